"""What members and their ensemble predict across the plane of two columns."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import narwhals as nw
import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.colors import Normalize, to_rgb
from scipy import sparse
from sklearn.base import is_classifier
from torch import Tensor

from torchens.analysis.trial import has_whole_members, member_answers, member_names
from torchens.core import settings
from torchens.core.metrics import top_class
from torchens.core.model import Array, Model
from torchens.data.containers import as_array, materialize, open_source, shape_of, take_rows
from torchens.data.frames import library_of
from torchens.data.inference import infer_schema
from torchens.data.schema import Schema
from torchens.ensembles.sampling import some_rows
from torchens.plots import style
from torchens.plots.points import MOST_POINTS, draw_points, name_of, read_colours

_USUAL_MEMBERS, _MOST_ACROSS = 3, 4
_MARGIN = 0.06


def decision_regions(
    model: Any,
    X: Any,
    y: Any = None,
    *,
    columns: Sequence[str | int] | None = None,
    n_members: int | None = None,
    resolution: int = 200,
    ax: Any = None,
) -> Any:
    """The first members' predictions, each in a panel, and then the ensemble's.

    Parameters
    ----------
    model : any fitted estimator
        Only torchens ensembles show members.
    columns : two names or indices, optional
        By default the first two columns of numbers. The others are held at their median, or their
        commonest category.
    n_members : int, optional
        By default three, or one for each of the given axes but the last.
    resolution : int
        How many points are predicted along each axis.
    ax : axes, or an array of them, optional
        A single one gets the ensemble, with its members' boundaries as lines. The result is `ax`,
        or without it the array of panels, or the only one.
    """
    if isinstance(model, Model):
        model._schema()
    given = None if ax is None else [style.axes_for(own) for own in np.ravel(ax)]
    if n_members is None:
        n_members = len(given) - 1 if given and len(given) > 1 else _USUAL_MEMBERS
    plane = _Plane.through(
        model, materialize(X), columns, settings.whole("resolution", resolution, 2)
    )
    whole, members = _predictions(model, plane, settings.whole("n_members", n_members, 0))
    panels = given or _new_panels(len(members) + 1)
    if 1 < len(panels) <= len(members):
        raise ValueError(
            f"{len(members)} members and their ensemble need more than {len(panels)} axes."
        )

    classes, target = np.asarray(model.classes_) if is_classifier(model) else None, None
    if y is not None:
        target = read_colours(y, shape_of(X)[0], classes is not None, classes)[0][plane.rows]
    titles = [*map(style.shown, members), "ensemble" if members else type(model).__name__]
    drawn = list(zip(titles, [*members.values(), whole], strict=True))[-len(panels) :]
    scale = Normalize(whole.min(), whole.max())
    if classes is None and target is not None:
        scale = Normalize(float(target[:, 0].min()), float(target[:, 0].max()))
    for panel, (title, response) in zip(panels, drawn, strict=False):
        is_last = response is whole
        surface = _fill(panel, plane, response, classes, scale)
        dots = {"markersize": 4.5, "markeredgewidth": 0.5, "markeredgecolor": "white"}
        if target is not None:
            draw_points(panel, plane.points, target, classes, name_of(y), is_last, **dots)
        elif is_last:
            _explain_colours(panel, surface, classes)
        style.label(panel, title, *plane.names)
    for spare in panels[len(drawn) :]:
        spare.set_axis_off()
    if len(panels) == 1 and members and classes is not None:
        _outline(panels[0], plane, list(members.values()))
    if ax is not None:
        return ax
    return np.array(panels) if members else panels[0]


@dataclass(frozen=True)
class _Plane:
    names: list[str]
    rows: Tensor  # Those of the caller's that are shown.
    points: Array  # (rows, 2)
    across: Array  # (resolution, resolution), as is `up`
    up: Array
    grid: Any  # A row for each cell, in a container like the caller's.

    @classmethod
    def through(cls, model: Any, X: Any, columns: Any, resolution: int) -> Self:
        is_ours, rows = isinstance(model, Model), some_rows(shape_of(X)[0], MOST_POINTS)
        X = take_rows(X, rows.numpy())
        schema = model._schema() if is_ours else infer_schema(open_source(X))[0]
        chosen = _two_columns(schema, columns)
        x = schema.encode(X, type(model).__name__).dense().numpy(force=True)
        origins = np.array([schema.columns[index].origin for index in chosen], float)
        points = x[:, chosen] + origins
        across, up = np.meshgrid(*(_span(values, resolution) for values in points.T))
        varied = dict(zip(chosen, (across.ravel(), up.ravel()), strict=True))
        names = [style.shown(schema.columns[index].name) for index in chosen]
        return cls(names, rows, points, across, up, _grid(X, x, schema, varied))


def _two_columns(schema: Schema, columns: Any) -> list[int]:
    names = [column.name for column in schema.columns]
    numbers = [index for index, column in enumerate(schema.columns) if column.kind == "number"]
    if columns is None:
        if len(numbers) < 2:
            raise ValueError(f"Decision regions need two columns of numbers, not {len(numbers)}.")
        return numbers[:2]
    chosen = [names.index(own) if own in names else own for own in np.array(columns, object).flat]
    if len(set(chosen)) != 2 or len(chosen) != 2 or not set(chosen) <= set(numbers):
        settings.refuse("columns", columns, "the names or indices of two columns of numbers")
    return chosen


def _span(values: Array, resolution: int) -> Array:
    finite = values[np.isfinite(values)]
    least, most = (finite.min(), finite.max()) if len(finite) else (0.0, 0.0)
    margin = _MARGIN * (most - least) or 0.5
    return np.linspace(least - margin, most + margin, resolution)


def _grid(X: Any, encoded: Array, schema: Schema, varied: dict[int, Array]) -> Any:
    """Members from other libraries need the caller's own kind of table, with its dtypes."""
    n_cells, typical = (
        len(next(iter(varied.values()))),
        list(map(_typical, encoded.T, schema.levels)),
    )
    if library_of(X):
        frame = nw.from_native(X, eager_only=True)
        by_name = {str(label): place for place, label in enumerate(frame.columns)}
        grid, parts = frame[np.zeros(n_cells, int)], []
        for index, column in enumerate(schema.columns):
            own = frame[:, by_name[column.name] if schema.named else index]
            if index in varied:
                parts.append(nw.new_series(own.name, varied[index], backend=frame.implementation))
            else:
                parts.append(own[np.full(n_cells, typical[index])])
        return grid.with_columns(parts).to_native()
    cells = X.toarray() if sparse.issparse(X) else X.to_dense() if isinstance(X, Tensor) else X
    cells = as_array(style.on_host(cells), "X")
    row = cells[typical, range(len(typical))]
    matrix = np.tile(row.astype(float if row.dtype.kind in "biuf" else object), (n_cells, 1))
    for index, values in varied.items():
        matrix[:, index] = values
    return torch.from_numpy(matrix) if isinstance(X, Tensor) else matrix


def _typical(values: Array, n_levels: int) -> int:
    """The row that holds the median, or the commonest category."""
    if len(known := np.flatnonzero(~np.isnan(values))) == 0:
        return 0
    if n_levels:
        return int(np.argmax(values == np.bincount(values[known].astype(int)).argmax()))
    return int(known[np.argsort(values[known])[len(known) // 2]])


def _predictions(model: Any, plane: _Plane, n_members: int) -> tuple[Array, dict[str, Array]]:
    """Class codes or first outputs on the grid: the model's, and its members' by name."""

    def surface(answers: Any) -> Array:
        return style.on_host(answers).reshape(*plane.up.shape, -1)[..., 0]

    if not isinstance(model, Model):
        answers = np.asarray(model.predict(plane.grid))
        if is_classifier(model):
            answers = (answers[:, None] == np.asarray(model.classes_)).argmax(1)
        return surface(answers), {}
    with model._threads():
        table, members = model._table(plane.grid), {}
        scores = model._scores(table)
        if n_members and has_whole_members(model):
            each = map(surface, member_answers(model, table, n_members))
            members = dict(zip(member_names(model), each, strict=False))
    return surface(top_class(scores) if is_classifier(model) else scores), members


def _new_panels(count: int) -> list[Axes]:
    from matplotlib import pyplot

    across = min(count, _MOST_ACROSS)
    down = -(-count // across)
    size = (6.4, 4.8) if count == 1 else (3 * across + 1.2, 3.1 * down)
    figure = pyplot.figure(figsize=size, layout="constrained")
    return [figure.add_subplot(down, across, place + 1) for place in range(count)]


def _fill(ax: Axes, plane: _Plane, response: Array, classes: Array | None, scale: Normalize) -> Any:
    from sklearn.inspection import DecisionBoundaryDisplay

    grid = {"xx0": plane.across, "xx1": plane.up, "response": response}
    if classes is None:  # To scikit-learn, a regressor's surface is that of two classes.
        display = DecisionBoundaryDisplay(n_classes=2, **grid)
        return display.plot(
            "pcolormesh", ax, cmap=style.SCALE, norm=scale, rasterized=True
        ).surface_
    tints = [_tint(style.look(code)["color"]) for code in range(len(classes))]
    colours = [*tints, _tint(style.GREY), _tint(style.GREY)]  # Grey is where a vote abstains.
    display = DecisionBoundaryDisplay(n_classes=len(colours), target_colors=colours, **grid)
    limits = {"vmin": -0.5, "vmax": len(colours) - 0.5}
    return display.plot("pcolormesh", ax, rasterized=True, **limits).surface_


def _tint(colour: str) -> tuple[float, ...]:
    return tuple(0.7 + 0.3 * part for part in to_rgb(colour))


def _explain_colours(ax: Axes, surface: Any, classes: Array | None) -> None:
    if classes is None:
        style.colour_bar(ax, surface, "prediction")
    else:
        nowhere = np.full((len(classes), 2), np.nan)
        draw_points(ax, nowhere, torch.arange(len(classes), device="cpu"), classes, None)


def _outline(ax: Axes, plane: _Plane, members: list[Array]) -> None:
    for response in members:
        for code in np.unique(response)[1:]:
            ax.contour(
                plane.across, plane.up, response == code, [0.5], colors=style.GREY, linewidths=0.6
            )
    ax.set_title(f"Ensemble; lines are the boundaries of {len(members)} members", fontsize="medium")
