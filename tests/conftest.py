"""`pytest --device cuda` runs the suite with its models on a card."""

import gc
import os
import random
import secrets

import pytest
import torch

from torchens.core import settings
from torchens.core.model import Model
from torchens.data import stored, table
from torchens.trees import engines

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this as it is imported.
if torch.__version__ < "2.16":  # 2.11 warns of unchecked sparse tensors even if that was asked for.
    torch.sparse.check_sparse_tensor_invariants.enable()


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help='where models with device="auto" fit')


def pytest_configure(config):
    config.addinivalue_line("markers", "cpu_only(reason): skipped with --device cuda")
    config.addinivalue_line("markers", "card_only: collected only with --device cuda")
    if config.option.device == "cpu":
        return
    try:
        chosen = settings.device(config.option.device)
    except ValueError as error:
        raise pytest.UsageError(error) from error
    choose = Model._choose_device

    def choose_device(self, X, table):
        is_free = self.device == "auto" and not isinstance(X, torch.Tensor)
        return chosen if is_free and engines._forced.get() != "numba" else choose(self, X, table)

    patch = pytest.MonkeyPatch()
    patch.setattr(Model, "_choose_device", choose_device)
    config.add_cleanup(patch.undo)


def pytest_collection_modifyitems(config, items):
    # One worker then starts on these, and only the other compiles numba's kernels.
    items.sort(key=lambda item: "triton" not in item.path.name)
    if config.option.device == "cpu":
        items[:] = [item for item in items if not item.get_closest_marker("card_only")]
        return
    for item in items:
        if mark := item.get_closest_marker("cpu_only"):
            item.add_marker(pytest.mark.skip(*mark.args, **mark.kwargs))
        elif hasattr(item, "callspec") and item.callspec.params.get("engine") == "numba":
            item.add_marker(pytest.mark.skip("The numba engine runs on the CPU."))


def pytest_collection_finish():
    """Collecting garbage would otherwise go over every module and test, again and again."""
    gc.freeze()
    gc.set_threshold(50_000)


def pytest_unconfigure():
    gc.unfreeze()  # Or Triton reports what was frozen as leaked.


def pytest_runtest_teardown(item):
    """A CUDA fault would fail every later test in its process, so have xdist start another."""
    if hasattr(item.config, "workerinput") and torch.cuda.is_initialized():
        try:
            torch.cuda.synchronize()
        except RuntimeError:
            os._exit(1)


@pytest.fixture(autouse=True)
def repeatable_seeds(request, monkeypatch):
    """Fits without a random_state get seeds from the test's name, so that a failure recurs."""
    monkeypatch.setattr(secrets, "randbits", random.Random(request.node.nodeid).getrandbits)


@pytest.fixture(scope="session")
def device(pytestconfig):
    """Where models fit, and so where to load their twins and make their tensors."""
    return pytestconfig.option.device


@pytest.fixture
def hasty_portfolio(monkeypatch):
    """The automatic ensemble's own members, each stopped after a few steps."""
    from torchens.ensembles.mixed import auto, portfolio

    def hasty(*arguments):
        return [own._replace(most_steps=8) for own in portfolio.portfolio(*arguments)]

    monkeypatch.setattr(auto, "portfolio", hasty)


@pytest.fixture
def little_memory(monkeypatch):
    """Tables of a thousand cells count as large, and are read in several uneven batches."""
    monkeypatch.setattr(stored, "SMALL_CELLS", 1000)
    monkeypatch.setattr(stored, "BATCH_CELLS", 2900)
    monkeypatch.setattr(stored, "BATCH_ROWS", 701)
    monkeypatch.setattr(table, "_REREAD_CELLS", 1000)
