"""Compiled kernels are cached on disk, and still run where nothing can be written."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import torchens

PACKAGE = Path(torchens.__file__).parent

COUNT_COMPILATIONS = """
import numpy as np
from numba.core import event
from torchens import AdaBoostClassifier, RandomForestClassifier, RandomForestRegressor

X = np.arange(99.0).reshape(33, 3) % 7
with event.install_recorder("numba:compile") as recorder:
    for rows, categories in [(X, [0]), (X.astype(np.float32), None)]:
        for cls in (AdaBoostClassifier, RandomForestClassifier, RandomForestRegressor):
            model = cls(n_estimators=2, categorical_features=categories).fit(rows, X[:, 1] > 2)
            model.predict(rows), model.predict_members(rows)
print(len(recorder.buffer))
"""

SORT = """
import torch
from torchens.trees.engines.numba import NumbaEngine, rows

order = NumbaEngine().argsort(torch.tensor([[3.0, 1.0, 2.0]]))
print(order.tolist(), rows.pack_sort_keys.stats.cache_path)
"""


def run(script, folder, **variables):
    environment = os.environ | {"PYTHONPATH": str(folder), **variables}
    command = [sys.executable, "-c", script]
    return subprocess.check_output(command, cwd=folder, env=environment, text=True).strip()


def test_a_second_process_compiles_nothing():
    exec(COUNT_COMPILATIONS, {})
    assert run(COUNT_COMPILATIONS, PACKAGE.parent) == "0"


def test_kernels_run_without_a_writable_cache(tmp_path):
    shutil.copytree(PACKAGE, tmp_path / "torchens", ignore=shutil.ignore_patterns("__pycache__"))
    blocked = tmp_path / "torchens/trees/engines/numba/__pycache__"
    blocked.touch()  # Unlike permissions, a file in a folder's place stops root too.
    folders = dict.fromkeys(["HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"], str(blocked))
    assert run(SORT, tmp_path, **folders) == "[[1, 2, 0]] None"
