"""A fitted model as one ONNX file, which also says how to encode a table for it."""

import json
import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn

import torchens
from torchens.core.description import describe
from torchens.core.estimator import Classifier, Regressor
from torchens.core.files import atomic_path
from torchens.core.metrics import top_class
from torchens.core.model import Model
from torchens.data.table import CPU, Table
from torchens.ensembles.unlabelled.imputer import ForestImputer
from torchens.members.fitted import Foreign
from torchens.nets.calling import evaluating
from torchens.trees.engines import forcing

_TRACED_ROWS = 3  # Torch takes a size of 0 or 1 for a constant.
_OPSET = 21


def export_onnx(model: Model, path: str | os.PathLike[str], example: Any) -> None:
    """Write `model(x)` with a free batch size. `example` is some rows, as `predict` takes them.

    The input is `x`. A classifier gives `probabilities` and `label`, an index into its classes or
    -1 if it abstains; any other model gives `predictions`. The metadata key `torchens` holds the
    columns, their categories and the classes, as JSON.
    """
    if not isinstance(model, Model):
        raise TypeError(f"export_onnx takes a torchens model, but got a {type(model).__name__}.")
    if isinstance(model, ForestImputer):
        raise TypeError("ForestImputer cannot be exported: its work depends on where the gaps are.")
    if find_spec("onnxscript") is None:
        raise ImportError("export_onnx needs onnxscript. Install torchens with its extra `onnx`.")
    from torchens.exporting.constants import TRANSLATIONS
    from torchens.exporting.tree_nodes import NodeEngine

    x = _traced_rows(model, example)
    for part in model.modules():
        if isinstance(part, Foreign):
            part.refuse_export()
    is_classifier, engine = isinstance(model, Classifier), NodeEngine()
    with atomic_path(path) as temporary, evaluating(model), forcing(engine), _quietly():
        model(x)  # This also says what is wrong with the example, more clearly than the tracer.
        program = torch.onnx.export(
            _Labelled(model).eval() if is_classifier else model,
            (x,),
            input_names=["x"],
            output_names=["probabilities", "label"] if is_classifier else ["predictions"],
            dynamic_shapes=({0: torch.export.Dim("rows")},),
            opset_version=_OPSET,
            custom_translation_table=TRANSLATIONS,
            verbose=False,
        )
        assert program is not None
        engine.fill_nodes(program.model)
        for node in program.model.graph.all_nodes():  # Stack traces would name the user's folders.
            node.metadata_props.clear()
        program.model.metadata_props["torchens"] = json.dumps(_description(model), allow_nan=False)
        program.save(temporary, external_data=False)


class _Labelled(nn.Module):
    """The top probability is not the label of a model with a threshold, or of one that abstains."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        model, probabilities = self.model, self.model(x)
        ranked = probabilities
        if hasattr(model, "_ranked"):
            ranked = model._ranked(probabilities, Table((x,), model.schema_.levels, x.device))
        label = top_class(ranked)
        return probabilities, label.where(label < model.n_classes_, -1)


def _traced_rows(model: Model, example: Any) -> Tensor:
    table = model._table(example)
    rows = torch.zeros(_TRACED_ROWS, dtype=torch.int64, device=CPU)
    if table.n_columns:
        return table.take(rows).dense()
    x = next(table.source.batches([rows]))
    if not isinstance(x, Tensor):
        raise TypeError("export_onnx needs a model that takes one tensor, and an example of that.")
    return x.to(table.device)


def _description(model: Model) -> dict[str, Any]:
    described = {"model": type(model).__name__, "written_by": torchens.__version__}
    extra: dict[str, Any] = {"columns": model.schema_.describe_columns()}
    if isinstance(model, Classifier):
        is_date = model.classes_.dtype.kind in "mM"
        extra["classes"] = describe(
            (model.classes_.astype(str) if is_date else model.classes_).tolist()
        )
    if isinstance(model, Classifier | Regressor):
        extra["target"] = model.target_name_
    return described | extra


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporter remarks on its own internals, and on libraries that are not installed."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            for kind in (DeprecationWarning, FutureWarning):
                warnings.simplefilter("ignore", kind)
            yield
    finally:
        logger.setLevel(level)
