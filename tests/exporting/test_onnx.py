"""Exported files give the models' answers in ONNX Runtime, in a process without torchens."""

import json
import subprocess
import sys
from importlib.util import find_spec

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import is_classifier
from sklearn.naive_bayes import GaussianNB
from torch import nn

import torchens as te
from tests.test_contract import table

pytestmark = pytest.mark.skipif(
    not (find_spec("onnxruntime") and find_spec("onnxscript")),
    reason="ONNX Runtime is not installed: it has no build for Python 3.15.",
)

RUNNER = """
import sys, pathlib, numpy, onnxruntime
for path in pathlib.Path(sys.argv[1]).glob("*.onnx"):
    session, x = onnxruntime.InferenceSession(path), numpy.load(path.with_suffix(".npy"))
    outputs, alone = session.run(None, {"x": x}), session.run(None, {"x": x[:1]})
    about = session.get_modelmeta().custom_metadata_map["torchens"]
    numpy.savez(path.with_suffix(".npz"), *outputs, alone=alone[0], about=about)
assert not {"torch", "torchens"} & set(sys.modules)
"""
FRAME, VALUES = table(400, seed=0)
LABELS = np.array(["low", "mid", "top"])[np.digitize(VALUES, [0.5, 1.5])]
FEW = {"n_estimators": 4, "random_state": 0}


def mixed_stack():
    members = {
        "boost": te.GradientBoostingClassifier(**FEW),
        "forest": te.RandomForestClassifier(oblique=True, **FEW),
        "stumps": te.AdaBoostClassifier(**FEW),
        "near": te.KNeighborsClassifier(weights="distance"),
        "net": te.MLPClassifier(8, epochs=2),
    }
    return te.StackingClassifier(list(members.items()), cv=2, random_state=0).fit(FRAME, LABELS)


MODELS = {
    "stack": mixed_stack,
    "abstaining": lambda: te.ExtraTreesClassifier(voting="majority", **FEW).fit(FRAME, LABELS),
    "tied": lambda: te.ExtraTreesClassifier(voting="hard", **FEW).fit(FRAME, LABELS),
    "threshold": lambda: te.CalibratedClassifier(te.GaussianNB(), threshold=0.2).fit(
        FRAME, VALUES > 1
    ),
    "values": lambda: te.AdaBoostRegressor(**FEW).fit(FRAME, np.c_[VALUES, -VALUES]),
}


def awkward_rows(model):
    """New rows; then some with each threshold, its neighbours, a gap or an unseen category."""
    x = model.encode(table(60, seed=1)[0]).cpu()
    trees = [
        part for part in model.modules() if hasattr(part, "threshold") and hasattr(part, "links")
    ]
    cuts = [(int(j), float(t)) for p in trees for j, t in zip(p.feature, p.threshold, strict=True)]
    cuts = [(j, t) for j, t in cuts if j in (0, 3) and np.isfinite(t)][:300]
    cells = [(j, np.nextafter(t, t + side)) for j, t in cuts for side in (-1, 0, 1)]
    cells += [(j, np.nan) for j in range(5)] * 5 + [
        (1, 9.0),
        (2, 500.0),
        (1, -1.0),
        (0, np.inf),
    ] * 5
    rows = x[torch.arange(len(cells)) % len(x)]
    rows[range(len(cells)), [j for j, _ in cells]] = torch.tensor(
        [v for _, v in cells], dtype=x.dtype
    )
    return torch.cat([x, rows])


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    folder, cases = tmp_path_factory.mktemp("onnx"), {}
    for name, make in MODELS.items():
        model = make()
        te.export_onnx(model, folder / f"{name}.onnx", FRAME[:1])
        cases[name] = model, awkward_rows(model)
    layers = nn.Conv2d(1, 2, 2), nn.BatchNorm2d(2), nn.Dropout(), nn.Flatten(), nn.Linear(8, 2)
    images = torch.randn(40, 1, 3, 3)
    model = te.DeepEnsembleClassifier(nn.Sequential(*layers), 2, epochs=1).fit(
        images, np.arange(40) % 2
    )
    te.export_onnx(model, folder / "images.onnx", images)
    cases["images"] = model, images
    for name, (_, x) in cases.items():
        np.save(folder / f"{name}.npy", x.numpy())
    subprocess.run([sys.executable, "-I", "-c", RUNNER, folder], check=True)
    return {name: (*case, dict(np.load(folder / f"{name}.npz"))) for name, case in cases.items()}


def test_the_runtime_gives_the_same_answers_and_the_file_describes_its_table(exported):
    for model, x, results in exported.values():
        expected = model(x.to(model._device())).numpy(force=True)
        assert_allclose(results["arr_0"], expected, atol=1e-5, rtol=0)
        assert_allclose(results["alone"], expected[:1], atol=1e-5, rtol=0)
        if is_classifier(model):
            labels = np.array([*json.loads(str(results["about"]))["classes"], None])
            assert_array_equal(
                labels[results["arr_1"]], np.array(model.predict(x).tolist(), object)
            )
    assert (exported["abstaining"][2]["arr_1"] == -1).any()
    for decided in exported["threshold"][2], exported["tied"][2]:
        assert (decided["arr_1"] != decided["arr_0"].argmax(1)).any()

    columns = json.loads(str(exported["stack"][2]["about"]))["columns"]
    assert [column["name"] for column in columns] == list(FRAME)
    assert [column["kind"] for column in columns] == [
        "number",
        "category",
        "category",
        "date",
        "boolean",
    ]
    assert columns[1]["categories"] == ["Bern", "Lima", "Oslo"]


def test_what_cannot_be_exported_is_named_and_leaves_no_file(tmp_path):
    X, y = np.arange(20.0)[:, None], np.arange(20) > 9
    with pytest.raises(TypeError, match="GaussianNB is not made of tensors"):
        te.export_onnx(te.BaggingClassifier(GaussianNB(), 2).fit(X, y), tmp_path / "m", X)
    with pytest.raises(ValueError, match="expecting 1 features"):
        te.export_onnx(te.GaussianNB().fit(X, y), tmp_path / "m", np.ones((2, 2)))
    assert not list(tmp_path.iterdir())
