"""Whether a model is as sure as it should be."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from torchens import analysis
from torchens.analysis.confidence import reliability_of
from torchens.analysis.reading import Probabilities, read_probabilities
from torchens.analysis.trial import Trial
from torchens.ensembles.sampling import some_rows
from torchens.plots import style
from torchens.plots.points import MOST_POINTS


def reliability(model: Any, X: Any, y: Any, *, n_bins: int = 10, ax: Axes | None = None) -> Axes:
    """How often a probability came true, in `n_bins` bins. A larger dot stands for more rows.

    It is the probability of the second of two classes, or with more that of the predicted one.
    """
    return draw_reliability(ax, read_probabilities(model, X, y), n_bins)


def draw_reliability(
    ax: Axes | None, probabilities: Probabilities, n_bins: int = 10, on: str = ""
) -> Axes:
    from sklearn.calibration import CalibrationDisplay

    ax, found = style.axes_for(ax), reliability_of(probabilities, n_bins)
    predicted, observed, counts = map(style.on_host, vars(found).values())
    display = CalibrationDisplay(observed, predicted, None, name="model")
    display.plot(ax=ax, curve_kwargs={"color": style.BLUE, "marker": ""})
    ax.scatter(predicted, observed, 10 + 150 * counts / counts.max(), color=style.BLUE)
    diagonal = next(line for line in ax.lines if line.get_linestyle() == ":")
    names = [f"model: calibration error {found.error:.3f}", "perfectly calibrated"]
    style.legend(ax, [display.line_, diagonal], names, loc="upper left")
    classes = probabilities.classes
    claim = style.shown(classes[1]) if len(classes) == 2 else "the predicted class"
    return style.label(
        ax, f"Reliability{on}", f"probability given to {claim}", "how often it was so"
    )


def margins(model: Any, X: Any, y: Any, *, ax: Axes | None = None) -> Axes:
    """The share of the rows whose margin is at most each value. At 0 it is the error."""
    found, ax = np.sort(style.on_host(analysis.margins(model, X, y))), style.axes_for(ax)
    if np.isnan(found).all():
        style.remark(ax, "margins are undefined for one class")
    else:
        shares = np.arange(len(found) + 1) / len(found)
        ax.step([-1, *found, 1], [*shares, 1], where="post", color=style.BLUE)
    ax.axvline(0, color=style.GREY, linestyle=":")
    across = "margin: support for the right class less that for the best other"
    return style.label(ax, "Margins", across, "share of rows with at most this margin")


def draw_predictions(ax: Axes | None, trial: Trial) -> Axes:
    """True values against predicted ones, for the first output."""
    from sklearn.metrics import PredictionErrorDisplay

    ax, name = style.axes_for(ax), style.shown(trial.data.target_name or "value")
    rows = some_rows(len(trial.outputs), MOST_POINTS).numpy()
    truth, predicted = (style.on_host(own)[rows, 0] for own in (trial.data.target, trial.outputs))
    dots = {"color": style.BLUE, "s": 10, "alpha": 0.4, "linewidths": 0}
    display = PredictionErrorDisplay(y_true=truth, y_pred=predicted)
    display.plot(ax, kind="actual_vs_predicted", scatter_kwargs=dots)
    ax.set_aspect("auto")
    for axis in ax.xaxis, ax.yaxis:
        axis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    return style.label(ax, f"Predictions ({trial.caption})", f"predicted {name}", f"true {name}")
