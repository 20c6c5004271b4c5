"""Scores of (rows, classes) probabilities or (rows, outputs) predictions, on their device."""

from collections.abc import Sequence

import numpy as np
import sklearn
import torch
from torch import Tensor

type Metrics = dict[str, Tensor | float]  # Tensors stay on their device until they are fetched.


def fetched(steps: Sequence[Metrics]) -> list[dict[str, float]]:
    """The metrics of some steps as numbers, for one wait."""
    tensors = [value for step in steps for value in step.values() if isinstance(value, Tensor)]
    numbers = iter(torch.stack(tensors).tolist() if tensors else ())
    return [
        {
            name: next(numbers) if isinstance(value, Tensor) else value
            for name, value in step.items()
        }
        for step in steps
    ]


def top_class(scores: Tensor) -> Tensor:
    """The first column with each row's highest score."""
    if scores.shape[-1] == 2:  # Several times as fast as argmax.
        return (scores[..., 1] > scores[..., 0]).long()
    return scores.argmax(-1)


def weighted_median(values: Tensor, weights: Tensor) -> Tensor:
    """Over the members of (members, rows, outputs): the least value with half of the weight."""
    ordered, order = values.movedim(0, 2).contiguous().sort(dim=2)
    running = weights[order].cumsum(2)
    return ordered.gather(2, (running < running[..., -1:] / 2).sum(2, keepdim=True))[..., 0]


def root_mean_square(errors: Tensor) -> Tensor:
    size = errors.abs().max().clamp(min=1e-300)  # Squares of extreme values would not fit.
    return (errors / size).square_().mean().sqrt() * size


def eval_metrics(outputs: Tensor, target: Tensor) -> Metrics:
    """What is plotted for held-out rows. A label that the model lacks counts as probability 0."""
    if target.is_floating_point():
        return {"eval/rmse": root_mean_square(outputs - target)}
    known = target < outputs.shape[1]
    given = outputs.gather(1, (target * known)[:, None])[:, 0] * known
    return {
        "eval/error": (top_class(outputs) != target).double().mean(),
        "eval/log_loss": -given.clamp(min=torch.finfo(given.dtype).eps).log().mean(),
    }


def score_outputs(outputs: Tensor, target: Tensor, weights: Tensor | None = None) -> float:
    """Accuracy, or R² averaged over the outputs."""
    outputs, target = outputs.cpu(), target.cpu()
    shares = None if weights is None else (weights / weights.max()).numpy(force=True)
    if target.is_floating_point():
        size = target.abs().amax(0).clamp(min=1e-300).log2().floor().exp2()  # Squares must fit.
        scaled = (target / size).numpy(), (outputs / size).numpy()
        return float(sklearn.metrics.r2_score(*scaled, sample_weight=shares))
    return float(np.average((top_class(outputs) == target).numpy(), weights=shares))
