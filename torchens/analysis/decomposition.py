"""A learner's expected loss as bias, variance and noise, from refits to bootstrap samples."""

from dataclasses import dataclass
from typing import Any

import torch
from sklearn.base import is_classifier
from torch import Tensor

from torchens.core import settings, threads
from torchens.core.estimator import Estimator
from torchens.data.dataset import Dataset, read_dataset
from torchens.data.samples import is_samples
from torchens.data.schema import SAMPLES
from torchens.data.table import CPU
from torchens.ensembles.sampling import Bootstrap
from torchens.members.training import LoopTraining, check_template
from torchens.members.wrapping import takes_samples
from torchens.trees.rules import draw

_TAKES_CLASSES = {
    **dict.fromkeys(["squared_error", "squared", "mse"], False),
    **dict.fromkeys(["zero_one", "0-1", "0-1_loss"], True),
}


@dataclass(frozen=True)
class BiasVariance:
    """`loss` is `bias + variance + noise`. If `noise` is None, the bias includes it.

    Under 0-1 loss, variance harms a row whose usual prediction is right, and helps one whose usual
    prediction is wrong: `variance` is `unbiased_variance` less `biased_variance`.
    """

    loss: float
    bias: float  # Squared, under squared error.
    variance: float
    noise: float | None = None
    unbiased_variance: float | None = None
    biased_variance: float | None = None


def bias_variance(
    estimator: Any,
    X_train: Any,
    y_train: Any,
    X_test: Any,
    y_test: Any,
    n_rounds: int = 50,
    loss: str | None = None,
    *,
    true_function: Any = None,
    max_samples: int | float = 1.0,
    random_state: Any = None,
) -> BiasVariance:
    """Fit `n_rounds` copies of any estimator, each to its own bootstrap sample, and test them all.

    Parameters
    ----------
    X_train, y_train : rows and their targets
        What the samples are drawn from.
    X_test, y_test : rows and their targets
        What every copy is tested on.
    loss : "squared_error" or "zero_one", optional
        By default it suits the estimator. 0-1 loss is divided as Domingos (2000) does.
    true_function : a function of `X_test`, or its values, optional
        The targets without their noise; for classes, each row's likeliest label.
    max_samples : int, or a share of the rows
        The size of a sample. Small ones from many rows are as good as new data.
    """
    rounds, seed = settings.whole("n_rounds", n_rounds, 2), settings.seed(random_state)
    if loss is None and not hasattr(estimator, "__sklearn_tags__"):
        settings.refuse("loss", loss, "given for an estimator without scikit-learn's tags")
    has_classes = (
        is_classifier(estimator)
        if loss is None
        else _TAKES_CLASSES[settings.choice("loss", loss, _TAKES_CLASSES)]
    )
    is_ours = isinstance(estimator, Estimator)
    reading: dict[str, Any] = {"classification": has_classes, "owner": "bias_variance"}
    with estimator._threads() if is_ours else threads.using(None):
        named = estimator.categorical_features if is_ours else None
        schema = SAMPLES if is_samples(X_train) and takes_samples(estimator) else None
        train = read_dataset(X_train, y_train, categorical_features=named, schema=schema, **reading)
        check_template(estimator, train)
        device = estimator._choose_device(X_train, train.table) if is_ours else CPU

        def read_test(y: Any, name: str) -> Dataset:
            like: dict[str, Any] = reading | {"schema": train.schema, "classes": train.classes}
            try:
                data = read_dataset(X_test, y, unseen_labels_ok=True, **like).to(device)
            except (TypeError, ValueError) as error:
                raise ValueError(f"In X_test and {name}: {error}") from error
            if data.target.shape[1:] != train.target.shape[1:]:
                raise ValueError(f"{name} and y_train have different numbers of columns.")
            return data

        test = read_test(y_test, "y_test")
        best = true_function(X_test) if callable(true_function) else true_function
        truth = None if best is None else read_test(best, "true_function").target
        n_rows, trainer = train.table.n_rows, LoopTraining(estimator, train.to(device))
        sample = Bootstrap(
            n_rows, settings.count_or_share("max_samples", max_samples, n_rows), None
        )
        keys = draw(seed, torch.arange(rounds, device=device))
        models = (trainer.fit(sample(key)[0], int(key)) for key in keys.split(1))
        answers = torch.stack([trainer.answers(model, test.table) for model in models])
        return (_zero_one if has_classes else _squared)(answers, test.target, truth)


def _squared(answers: Tensor, target: Tensor, truth: Tensor | None) -> BiasVariance:
    """With the truth, the loss is that expected under new noise, which is not tied to the bias."""
    errors = answers - (target if truth is None else truth)
    loss, bias = float(errors.square().mean()), float(errors.mean(0).square().mean())
    noise = None if truth is None else float((target - truth).square().mean())
    return BiasVariance(loss + (noise or 0), bias, float(errors.var(0, correction=0).mean()), noise)


def _zero_one(answers: Tensor, target: Tensor, truth: Tensor | None) -> BiasVariance:
    best, usual = target if truth is None else truth, answers.mode(0).values
    is_biased = usual != best

    def share(cases: Tensor) -> float:
        return float(cases.double().mean())

    harm, aid = share((answers != usual) & ~is_biased), share((answers == best) & is_biased)
    loss = share(answers != target)
    noise = None if truth is None else loss - share(answers != truth)
    return BiasVariance(loss, share(is_biased), harm - aid, noise, harm, aid)
