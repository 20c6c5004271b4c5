"""Measure deep ensembles beside a plain loop and Ensemble-Pytorch, and MLP* beside scikit-learn."""

import argparse
import logging
import time
import warnings
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from harness import describe_machine, mean_result, measure, print_row
from sklearn import neural_network
from sklearn.compose import (
    TransformedTargetRegressor,
    make_column_selector,
    make_column_transformer,
)
from sklearn.datasets import load_digits, make_classification
from sklearn.exceptions import ConvergenceWarning
from sklearn.impute import SimpleImputer
from sklearn.metrics import log_loss, roc_auc_score
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from tables import PUBLIC, Split, splits
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import torchens
from torchens.analysis import uncertainty
from torchens.nets.methods import METHODS

_BATCH, _SEEDS, _TURNS = 128, 5, 3


def mlp(n_inputs: int, width: int, n_outputs: int = 10) -> nn.Module:
    layers = nn.Linear(n_inputs, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()
    return nn.Sequential(*layers, nn.Linear(width, n_outputs))


class Written(nn.Module):
    """The same network with a `forward` of its own."""

    def __init__(self) -> None:
        super().__init__()
        self.first, self.second, self.last = nn.Linear(64, 64), nn.Linear(64, 64), nn.Linear(64, 10)

    def forward(self, x: Tensor) -> Tensor:
        return self.last(self.second(self.first(x).relu()).relu())


def cnn() -> nn.Module:
    def block(n_inputs: int, n_outputs: int) -> nn.Module:
        convolution = nn.Conv2d(n_inputs, n_outputs, 3, padding=1)
        return nn.Sequential(convolution, nn.BatchNorm2d(n_outputs), nn.ReLU(), nn.MaxPool2d(2))

    return nn.Sequential(block(3, 16), block(16, 32), nn.Flatten(), nn.Linear(32 * 8 * 8, 10))


# A network, the shape of a row, and the numbers of members, rows and epochs.
_TIMED: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...], int, int, int]] = {
    "2 x 64": (partial(mlp, 64, 64), (64,), 16, 4096, 8),
    "2 x 64, own class": (Written, (64,), 16, 4096, 8),
    "2 x 128": (partial(mlp, 64, 128), (64,), 16, 4096, 3),
    "2 x 512": (partial(mlp, 64, 512), (64,), 4, 4096, 3),
    "CNN": (cnn, (3, 32, 32), 4, 1024, 2),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", choices=["speed", "digits", "tables"])
    parser.add_argument("names", nargs="*", help="only these networks, methods or tables")
    parser.add_argument("--data", type=Path, help="the public tables")
    parser.add_argument("--device", type=torch.device, default="cpu", help="for the speed suite")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    print(describe_machine("torchens torch scikit-learn torchensemble"))
    if arguments.suite == "speed":
        print_row(["network", "members", "seconds", "plain loop", "Ensemble-Pytorch"])
        for name in arguments.names or _TIMED:
            print_row([name, *_speeds(*_TIMED[name], arguments.device)])
    elif arguments.suite == "digits":
        members = ["mean member's", "best member's", "new class AUC"]
        print_row(["method", "accuracy, %", "least", "log loss", *members])
        for method in arguments.names or METHODS:
            print_row([method, *_on_digits(method)])
            if method == "independent":
                print_row([f"{method}, 100 epochs", *_on_digits(method, epochs=100)])
    else:
        print_row(["table", "our loss", "scikit-learn's", "ratio", "our seconds", "theirs"])
        for name in arguments.names or PUBLIC:
            print_row([name, *_on_table(name, arguments.data)])


def _speeds(
    make: Callable[[], nn.Module],
    shape: tuple[int, ...],
    size: int,
    n_rows: int,
    epochs: int,
    device: torch.device,
) -> list[Any]:
    """Our time, and the others' over it. They take turns, and the least of each counts."""
    X, y = make_classification(n_rows, int(np.prod(shape)), n_informative=12, n_classes=10)
    X, y = torch.tensor(X, dtype=torch.float32).view(-1, *shape), torch.tensor(y)
    X, y = X.to(device), y.to(device)
    fits = [_fit_ours, _fit_plainly] + [_fit_peer] * bool(find_spec("torchensemble"))
    least = [np.inf] * len(fits)
    for turn in range(_TURNS + 1):  # The first is short, and loads what each needs.
        for place, fit in enumerate(fits):
            start = time.perf_counter()
            fit(make, size, *((X, y, epochs) if turn else (X[:_BATCH], y[:_BATCH], 1)))
            torch.get_device_module(device).synchronize()
            least[place] = min(least[place], time.perf_counter() - start if turn else np.inf)
    return [size, least[0], *(other / least[0] for other in least[1:])]


def _fit_ours(make: Callable[[], nn.Module], size: int, X: Tensor, y: Tensor, epochs: int) -> None:
    settings = {"epochs": epochs, "batch_size": _BATCH, "optimizer": "adam", "n_jobs": 1}
    torchens.DeepEnsembleClassifier(make(), size, **settings).fit(X, y)


def _fit_plainly(
    make: Callable[[], nn.Module], size: int, X: Tensor, y: Tensor, epochs: int
) -> None:
    """With batches cut straight from the tensors, which is faster than a DataLoader."""
    for module in (make().to(X.device) for _ in range(size)):
        optimizer = torch.optim.Adam(module.parameters())
        for _ in range(epochs):
            for rows in torch.randperm(len(y), device=X.device).split(_BATCH):
                optimizer.zero_grad()
                nn.functional.cross_entropy(module(X[rows]), y[rows]).backward()
                optimizer.step()


def _fit_peer(make: Callable[[], nn.Module], size: int, X: Tensor, y: Tensor, epochs: int) -> None:
    from torchensemble import VotingClassifier

    logging.disable()
    model = VotingClassifier(estimator=make(), n_estimators=size, cuda=X.is_cuda)
    model.set_optimizer("Adam")
    loader = DataLoader(TensorDataset(X, y), _BATCH, shuffle=True)
    with redirect_stdout(None):
        model.fit(loader, epochs, save_model=False)


def _on_digits(method: str, **settings: int) -> list[Any]:
    X, y = load_digits(return_X_y=True)
    results = []
    for seed in range(4 * _SEEDS if method == "independent" else _SEEDS):  # Its margin is small.
        train, test, known, truth = train_test_split(X / 16, y, random_state=seed, stratify=y)
        make = partial(torchens.DeepEnsembleClassifier, method=method, random_state=seed)
        model = make(mlp(64, 64), **settings).fit(train, known)
        row = [100 * model.score(test, truth), log_loss(truth, model.predict_proba(test))]
        if method == "independent":
            losses = [log_loss(truth, own) for own in model.predict_members(test, True)]
            row += [np.mean(losses), min(losses)]
            is_kept = known != seed % 10
            model = make(mlp(64, 64, 9), **settings).fit(train[is_kept], known[is_kept])
            row.append(roc_auc_score(truth == seed % 10, uncertainty(model, test).epistemic))
        results.append(row)
    means = np.mean(results, 0).tolist()
    return [means[0], min(row[0] for row in results), *means[1:]]


def _on_table(name: str, folder: Path) -> list[Any]:
    warnings.simplefilter("ignore", ConvergenceWarning)
    results = [
        (measure(_ours(split), split, repeat=False), measure(_scaled(split), split, repeat=False))
        for split in splits(name, folder, as_frame=True)
    ]
    ours, theirs = (mean_result(list(own)) for own in zip(*results, strict=True))
    return [ours.loss, theirs.loss, ours.loss / theirs.loss, ours.fit, theirs.fit]


def _ours(split: Split) -> Any:
    kind = torchens.MLPRegressor if split.is_regression else torchens.MLPClassifier
    return kind(random_state=0, n_jobs=1)


def _scaled(split: Split) -> Any:
    columns = make_column_transformer(
        (
            OneHotEncoder(handle_unknown="ignore", max_categories=100, sparse_output=False),
            make_column_selector(dtype_exclude="number"),
        ),
        remainder=make_pipeline(SimpleImputer(), StandardScaler()),
    )
    if not split.is_regression:
        return make_pipeline(columns, neural_network.MLPClassifier(random_state=0))
    network = make_pipeline(columns, neural_network.MLPRegressor(random_state=0))
    return TransformedTargetRegressor(network, transformer=StandardScaler())


if __name__ == "__main__":
    main()
