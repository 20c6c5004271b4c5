"""The commands on tables that are read in batches, or that ranks share."""

import json
import multiprocessing
import os
import socket
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

pytest.importorskip("polars", reason="polars, which reads the files, is not installed.")

import polars as pl

import torchens
from tests.cli.launching import run_rank
from tests.cli.test_commands import run  # noqa: F401
from torchens.cli import delimited, sharing

# ruff: noqa: F811
N = 600
QUIET = "--set n_estimators=4 --set log_dir=None"


@pytest.fixture
def rows(tmp_path):
    """Also as three uneven files. Only the last has one of the classes, and one of the shops."""
    rng, is_late = np.random.default_rng(0), np.arange(N) >= 500
    x, shop = rng.normal(size=N), rng.integers(3, size=N) + 10 * is_late
    kind = np.where(is_late & (x > 0), 2, x + (shop == 1) > 0.3)
    frame = pl.DataFrame({"x": x, "shop": shop, "junk": x * 0, "kind": kind, "size": x * x + shop})
    frame[[3, 550], "kind"] = None
    (tmp_path / "parts").mkdir()
    for index, part in enumerate([frame[:100], frame[100:380], frame[380:]]):
        part.write_parquet(tmp_path / "parts" / f"{index}.parquet")
    frame.write_csv(tmp_path / "rows.csv")
    return frame


@pytest.fixture
def short_batches(monkeypatch, little_memory):
    monkeypatch.setattr(delimited, "_BATCH_CELLS", 140)
    monkeypatch.setattr("torchens.data.stored.BATCH_CELLS", 700)


@pytest.mark.parametrize("target", ["kind", "size", "shop --category shop"])
def test_a_folder_on_disk_gives_the_report_and_model_of_one_in_memory(run, rows, target, request):
    command = f"fit parts --target {target} --drop junk --category shop --model boosting {QUIET}"
    whole, model = run(command), torchens.load("parts-boosting.safetensors")
    request.getfixturevalue("little_memory")
    batched, twin = run(command), torchens.load("parts-boosting.safetensors")
    assert twin.schema_ == model.schema_
    assert_array_equal(
        twin.predict(rows.cast({"shop": str})), model.predict(rows.cast({"shop": str}))
    )
    assert (batched.err, batched.out.split("Held-out")[0]) == (
        whole.err,
        whole.out.split("Held-out")[0],
    )


@pytest.mark.usefixtures("short_batches")
def test_text_that_stays_on_disk_is_read_as_numbers(run, rows):
    texts = rows.cast({"x": str})
    texts.write_parquet("texts.parquet")
    for table in "parts", "texts.parquet":
        run(f"fit {table} --target size --model boosting {QUIET} --out {table}.model")
    predictions = (torchens.load(f"{n}.model").predict(rows) for n in ("parts", "texts.parquet"))
    assert_array_equal(*predictions)
    texts[500, "x"] = "many"
    texts.write_parquet("texts.parquet")
    error = run("fit texts.parquet --target size --model boosting", status=1).err
    assert "row 501, column 'x': 'many' is not a number" in error


@pytest.mark.parametrize("table", ["parts", "rows.csv"])
def test_batches_give_the_output_of_the_whole(run, rows, table, request):
    model = torchens.DecisionTreeClassifier(max_depth=2).fit(rows.drop_nulls(), "kind")
    model.save("model")
    scores = run(f"evaluate model {table} --json")
    request.getfixturevalue("short_batches")
    header, *shares = run(f"predict model {table} --proba").rows
    assert header == ["0", "1", "2"]
    assert_array_equal(np.array(shares, float), model.predict_proba(rows))
    assert run(f"evaluate model {table} --json") == scores


def predict_column(run, known, cells, status=0):
    model = torchens.DecisionTreeClassifier().fit(pl.DataFrame({"x": known}), ["low", "high"])
    model.save("model")
    Path("table.csv").write_text("".join(f"{cell};note\n" for cell in ["x", *cells]))
    result = run("predict model table.csv --out out.csv", status)
    return result.err if status else Path("out.csv").read_text().split()[1:]


DAYS = np.array(["2024-02-01", "2024-11-01"], "M8[D]")


@pytest.mark.usefixtures("short_batches")
@pytest.mark.parametrize("order", [1, -1], ids=["later", "earlier"])
def test_one_batch_settles_the_doubt_of_another(run, order):
    cells = ["02/11/2024"] * 150 + ["31/01/2024"]
    assert predict_column(run, DAYS, cells[::order]) == (["high"] * 150 + ["low"])[::order]


@pytest.mark.usefixtures("short_batches")
@pytest.mark.parametrize(
    ("known", "cells", "message"),
    [
        (DAYS, ["02/11/2024"] * 150, "line 2, column 'x': '02/11/2024' may have the day"),
        (DAYS, ["31/01/2024"] * 140 + ["01/31/2024"], "line 142, column 'x'"),
        ([1, 2000], ["1,5"] * 140 + ["2.25"], "line 142, column 'x': '2.25' is not a number"),
    ],
    ids=["doubt", "two orders", "two marks"],
)
def test_a_fault_in_any_batch_leaves_no_output(run, known, cells, message):
    assert message in predict_column(run, known, cells, status=1)
    assert sorted(os.listdir()) == ["model", "table.csv"]  # noqa: PTH208


def test_no_file_of_a_folder_is_overwritten(run, rows):
    assert "is an input" in run("fit parts --target kind --out parts/1.parquet", status=1).err


@pytest.mark.parametrize(
    ("edges", "n_ranks", "cuts"),
    [
        ([0, 10, 20, 30, 90], 3, [0, 20, 30, 90]),
        ([0, 80, 85, 90], 3, [0, 80, 85, 90]),
        ([0, 20, 44, 50, 90], 2, [0, 44, 90]),
    ],
)
def test_every_rank_gets_whole_files(edges, n_ranks, cuts):
    assert sharing._moved_to(edges, [90 * k // n_ranks for k in range(n_ranks + 1)]) == cuts


@pytest.mark.cpu_only("The ranks use gloo, on the CPU.")
@pytest.mark.skipif(os.name != "posix", reason="needs a fork server")
def test_two_ranks_write_the_model_of_one_process(run, rows, tmp_path):
    (tmp_path / "bad").mkdir()
    for index, size in enumerate([["1", "2"], ["3", "many"]]):
        pl.DataFrame({"x": [1, 2], "size": size}).write_parquet(f"bad/{index}.parquet")
    fits = {
        "boosted": f"fit parts --target kind --category shop --model boosting {QUIET}",
        "values": f"fit rows.csv --target size --model boosting {QUIET}",
        "forest": f"fit parts --target kind --model forest {QUIET}",
        "spoilt": "fit bad --target size --task regression --model boosting",
    }
    reports = {name: run(f"{fits[name]} --out {name}-alone").out for name in list(fits)[:3]}
    with ExitStack() as stack:
        servers = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in fits]
        ports = [server.getsockname()[1] for server in servers]
    commands = {
        port: f"{fit} --set device=cpu --out {name}"
        for port, (name, fit) in zip(ports, fits.items(), strict=True)
    }
    context = multiprocessing.get_context("forkserver")  # One import serves both ranks.
    context.set_forkserver_preload(["tests.cli.launching"])
    ranks = [context.Process(target=run_rank, args=(rank, tmp_path, commands)) for rank in (0, 1)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join(200)
        process.kill()
    first, second = (
        dict(zip(fits, json.loads(Path(f"{rank}.json").read_text()), strict=True))
        for rank in (0, 1)
    )

    for name, report in reports.items():
        assert (first[name][0], *second[name][:3]) == (0, 0, "", "")
        assert first[name][1].splitlines()[:3] == report.splitlines()[:3]
        table = rows.cast({"shop": str}) if name == "boosted" else rows
        together, alone = (torchens.load(path) for path in (name, f"{name}-alone"))
        assert_allclose(together(together.encode(table)), alone(alone.encode(table)), 0, 1e-9)
    assert "Left out 2 rows" in first["boosted"][2]
    assert (first["boosted"][3], second["boosted"][3]) == ([0, 379], [380, N - 1])
    assert first["forest"][3] == second["forest"][3] == [0, N - 1]

    assert (first["spoilt"][0], second["spoilt"][0]) == (1, 1)
    assert "Rank 1 failed" in first["spoilt"][2]
    assert "row 4, column 'size': 'many' is not a number" in first["spoilt"][2]
    assert not list(tmp_path.glob("*spoilt*"))
