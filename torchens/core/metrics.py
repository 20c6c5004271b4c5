"""Scores of (rows, classes) probabilities or (rows, outputs) predictions, on their device."""

import numpy as np
import torch
from sklearn.metrics import r2_score
from torch import Tensor


def top_class(scores: Tensor) -> Tensor:
    """The first column with each row's highest score."""
    if scores.shape[-1] == 2:  # Several times as fast as argmax.
        return (scores[..., 1] > scores[..., 0]).long()
    return scores.argmax(-1)


def curve_point(outputs: Tensor, target: Tensor) -> dict[str, float]:
    """What is plotted for held-out rows. A label that the model lacks counts as probability 0."""
    if target.is_floating_point():
        return {"rmse": float((outputs - target).square().mean().sqrt())}
    known = target < outputs.shape[1]
    given = outputs.gather(1, (target * known)[:, None])[:, 0] * known
    return {
        "error": float((top_class(outputs) != target).double().mean()),
        "log_loss": float(-given.clamp(min=torch.finfo(given.dtype).eps).log().mean()),
    }


def score_outputs(outputs: Tensor, target: Tensor, weights: Tensor | None = None) -> float:
    """Accuracy, or R² averaged over the outputs."""
    outputs, target = outputs.cpu(), target.cpu()
    shares = None if weights is None else (weights / weights.max()).numpy(force=True)
    if target.is_floating_point():
        return float(r2_score(target.numpy(), outputs.numpy(), sample_weight=shares))
    return float(np.average((top_class(outputs) == target).numpy(), weights=shares))
