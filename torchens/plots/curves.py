"""Whether more members, more rows or a more complex learner would help."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator, NullLocator
from sklearn.base import clone, is_classifier

from torchens import analysis
from torchens.analysis.trial import Trial, try_on
from torchens.core import settings
from torchens.members.copying import unfitted, unlogged
from torchens.plots import style

_MOST_ON_A_LINEAR_AXIS = 30


def ensemble_size(model: Any, X: Any, y: Any, *, ax: Axes | None = None) -> Axes:
    """Accuracy or R² of the first member, the first two and so on, against members alone."""
    return draw_sizes(ax, try_on(model, X, y))


def draw_sizes(ax: Axes | None, trial: Trial) -> Axes:
    ax, sizes = style.axes_for(ax), list(trial.stages)
    is_long = sizes[-1] > _MOST_ON_A_LINEAR_AXIS
    marker = None if is_long else "o"
    lines = ax.plot(sizes, list(trial.stages.values()), color=style.BLUE, marker=marker)
    names = ["ensemble"]
    if best := trial.best_member():
        lines.append(ax.axhline(best[1], color=style.VERMILION, linestyle="--"))
        names.append(best[0] if trial.answers is None else f"best on these rows: {best[0]}")
    if len(trial.names) > 2:  # The best of many is partly the luckiest, which the median is not.
        median = float(trial.member_scores()[0].nanquantile(0.5))
        lines.append(ax.axhline(median, color=style.GREY, linestyle=":"))
        names.append(f"median of {len(trial.names)} members")
    if is_long:
        _logarithmic(ax)
    else:
        ax.locator_params("x", integer=True, min_n_ticks=1)
    style.legend(ax, lines, names, loc="best")
    title = f"Score against ensemble size ({trial.caption})"
    return style.label(ax, title, "number of members", trial.score_name)


def learning_curve(
    estimator: Any, X: Any, y: Any, *, ax: Axes | None = None, **options: Any
) -> Axes:
    """Training and cross-validated scores against the number of training rows.

    `options`, such as `cv`, `scoring` and `train_sizes`, go to scikit-learn's
    `LearningCurveDisplay.from_estimator`. Rows are shuffled unless `shuffle=False`.
    """
    from sklearn.model_selection import LearningCurveDisplay

    ax, usual = style.axes_for(ax), "accuracy" if is_classifier(estimator) else "R²"
    named = {} if "scoring" in options else {"score_name": usual}
    options = {"shuffle": True, "random_state": 0, **named, **options}
    display = LearningCurveDisplay.from_estimator(
        unlogged(unfitted(estimator)), X, y, ax=ax, **options
    )
    for index, line in enumerate(display.lines_ or ()):
        line.set(**style.look(index))
    for colour, band in zip(style.COLOURS, display.fill_between_ or (), strict=False):
        band.set(color=colour, alpha=0.2, linewidth=0)
    if display.lines_ and len(display.lines_) == 2:
        style.legend(ax, display.lines_, ["training rows", "held-out rows"])
    return style.label(ax, "Learning curve", "number of training rows", ax.get_ylabel())


def history(model: Any, tags: Sequence[str] | None = None, *, ax: Axes | None = None) -> Axes:
    """The curves in `history_` that `tags` names. By default, the first loss or error there."""
    curves = getattr(model, "history_", None)
    if not curves:
        raise ValueError(f"This {type(model).__name__} has no history_. Call `fit` first.")
    if tags is None:
        scored = [tag for tag in curves if tag.startswith(("train/", "eval/", "valid", "oob/"))]
        first = (scored or list(curves))[0]
        tags = [tag for tag in scored if _measure(tag) == _measure(first)] or [first]
    tags = [tags] if isinstance(tags, str) else tags
    ax, lines = style.axes_for(ax), []
    for index, tag in enumerate(tags):
        values = curves[settings.choice("Each of tags", tag, curves)]
        lines += ax.plot(range(1, len(values) + 1), values, markevery=0.15, **style.look(index))
    ax.locator_params("x", integer=True, min_n_ticks=1)
    style.legend(ax, lines, tags)
    step = "epoch" if hasattr(model, "epochs") else "number of members"
    measures = ", ".join(dict.fromkeys(map(_measure, tags)))
    return style.label(ax, "The course of the fit", step, measures)


def bias_variance(
    estimator: Any,
    X_train: Any,
    y_train: Any,
    X_test: Any,
    y_test: Any,
    *,
    param_name: str,
    param_range: Sequence[Any],
    ax: Axes | None = None,
    **options: Any,
) -> Axes:
    """Bias, variance and their sum, the expected loss, for each value of one setting.

    `param_name` is the setting, and `param_range` its values. `X_train`, `y_train`, `X_test`,
    `y_test` and `options`, such as `n_rounds`, go to `analysis.bias_variance`.
    """
    if len(values := list(param_range)) == 0:
        settings.refuse("param_range", param_range, "one value or more")
    options["random_state"] = settings.seed(options.get("random_state"))  # The same samples.
    rows = X_train, y_train, X_test, y_test
    varied = (clone(estimator).set_params(**{param_name: value}) for value in values)
    found = [analysis.bias_variance(own, *rows, **options) for own in varied]
    is_squared, has_noise = found[0].biased_variance is None, found[0].noise is not None
    bias = ("bias²" if is_squared else "bias") + ("" if has_noise else " and noise")
    names = {"loss": "expected loss", "bias": bias, "variance": "variance"}
    names |= {"noise": "noise"} if has_noise else {}
    ax, places, lines = style.axes_for(ax), np.arange(len(values)), []
    for index, part in enumerate(names):
        lines += ax.plot(places, [getattr(own, part) for own in found], **style.look(index))
    step = 1 + len(values) // 13
    ax.set_xticks(places[::step], [_brief(value) for value in values[::step]], **style.PLAIN)
    style.legend(ax, lines, list(names.values()))
    unit = "mean squared error" if is_squared else "share of wrong labels"
    return style.label(ax, "Bias and variance against complexity", param_name, unit)


def _logarithmic(ax: Axes) -> None:
    ax.set_xscale("log")
    ax.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
    ax.xaxis.set_minor_locator(NullLocator())
    ax.xaxis.set_major_formatter("{x:,.0f}")


def _measure(tag: str) -> str:
    return tag.rpartition("/")[2]


def _brief(value: Any) -> str:
    return f"{value:.3g}" if isinstance(value, float) else style.shown(value)
