"""Two and three real processes, with uneven shards, against one process."""

import multiprocessing
import pickle
import re
from functools import cache

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import torchens
from tests.distributed import cases
from torchens.data.table import Table
from torchens.trees import shared_bins
from torchens.trees.binning import BinnedTable
from torchens.trees.engines import Engine

pytestmark = [
    pytest.mark.cpu_only("The ranks use gloo, on the CPU."),
    pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork"),
    pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning"),
]

alone = cache(cases.fit)
FAULTS = {
    "gap": "target y contains NaN",
    "columns": "Ranks 0 and 1 have different columns: only one has 'x'",
    "kinds": "'x' is a category on some ranks and a number on others",
    "settings": "Ranks 0 and 1 differ in the setting max_depth",
    "other rows": "differ in their rows",
    "earlier": "differ in the model to go on from",
    "mode": r"RandomForestRegressor cannot fit with distributed\('rows'\). It takes .*'members'",
    "loss": "quantiles cannot work",
    "member": r"Member 1 \(Linear\) fails",
}


def run_ranks(size, folder):
    context = multiprocessing.get_context("fork")  # Their imports would take longer than the fits.
    ranks = [context.Process(target=cases.main, args=(r, size, folder)) for r in range(size)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join(250)
        process.kill()
    codes = [process.exitcode for process in ranks]
    assert codes == [0] * (size - 1) + [-9]
    return [pickle.loads((folder / str(rank)).read_bytes()) for rank in range(size)]


@pytest.mark.parametrize("size", [2, 3])
def test_ranks_end_with_the_model_of_one_process_or_all_with_an_error(
    size, tmp_path, subtests, capfd
):
    expected = {name: alone(name) for name in cases.CASES}  # This also compiles the kernels, once.
    first, *others = results = run_ranks(size, tmp_path)
    assert "find_unused_parameters" not in capfd.readouterr().err
    for name in [*cases.CASES, *cases.OWN_CASES]:
        with subtests.test(name):
            for other in others:
                np.testing.assert_equal(other[name], first[name])
            if name in cases.OWN_CASES:
                labels = np.unique(cases.LABELS)[first[name]["outputs"].argmax(1)]
                assert np.mean(labels == cases.LABELS) > 0.75
            elif name in ("forest", "extra trees", "bag"):
                np.testing.assert_equal(first[name], expected[name])
            else:
                slack = 1e-5 if name in ("network", "network values", "deep") else 1e-9
                assert_allclose(first[name]["outputs"], expected[name]["outputs"], 0, slack)
    for name in ("classes", "values", "adaboost", "network"):
        for tag, curve in expected[name]["history"].items():
            assert_allclose(first[name]["history"][tag], curve, 1e-5)

    for name, message in FAULTS.items():
        with subtests.test(name):
            assert all(re.search(f"{message}.*Fitted: False", own[name], re.S) for own in results)
    assert all(np.mean(own["memorised"] == cases.NOISE) < 0.58 for own in results)
    assert all(own["blank"] == (("Bern", "Lima", "Oslo"), first["blank"][1]) for own in results)
    assert first["gap"].startswith("Rank 1 failed.")
    for rank in range(size - 1):  # The last rank was killed.
        assert re.search("lost touch.*Fitted: False", (tmp_path / f"{rank}.txt").read_text())

    assert [own["logged"][0] for own in results] == [2] * size
    runs = [str(run) for run in tmp_path.glob("runs/*")]
    assert [own["logged"][1] for own in results if own["logged"][1]] == runs
    assert len(runs) == (size == 2)


def test_bins_from_a_sketch_are_even_and_agree_with_their_thresholds(monkeypatch):
    monkeypatch.setattr(shared_bins, "_MOST_VALUES", 512)
    x = torch.randn(20_000, 1, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    x[:4000], x[-1] = 0.25, torch.inf
    table, shares = Table((x,), (0,)), torch.arange(1, 16) / 16
    used = torch.ones(1, dtype=torch.bool)
    ranges = shared_bins.SharedRanges(table, used, None, shares.double(), Engine()).of(
        used.long() - 1
    )
    codes = Engine().find_bins(x[:, 0], torch.tensor([0, len(x)]), ranges.highest, ranges.starts)
    assert (
        (ranges.lowest[codes.long()] <= x[:, 0]) & (x[:, 0] <= ranges.highest[codes.long()])
    ).all()
    exact = BinnedTable(table, used, None, 16, Engine()).bins.dense[0]
    assert_allclose(codes.bincount(), exact.bincount(), atol=100)


def test_a_mode_needs_a_process_group():
    with pytest.raises(RuntimeError, match="torchrun"), torchens.distributed("rows"):
        pass
    with pytest.raises(ValueError, match="mode must be"), torchens.distributed("columns"):
        pass
