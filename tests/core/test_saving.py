"""A model file holds everything, runs nothing, and is either whole or refused."""

import enum
import json
import os
import pickle
import re
import stat
import subprocess
import sys
import uuid
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_array_equal
from safetensors.torch import save_file
from sklearn.datasets import load_iris

import torchens
from tests.optional import names_of, pl
from torchens import AdaBoostClassifier, DecisionTreeClassifier, RandomForestClassifier, load
from torchens.core import saving
from torchens.core.saving import write

X, Y = load_iris(return_X_y=True)
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX files")


@pytest.fixture
def forest():
    return RandomForestClassifier(3, oob_score=True, random_state=0).fit(X, Y)


@pytest.fixture
def path(forest, tmp_path):
    forest.save(tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


def read(path):
    header, tensors = saving.read(path)
    return header, {name: tensor.clone() for name, tensor in tensors.items()}


def assert_refused(path, cause=""):
    with pytest.raises(ValueError, match=f"Cannot load .*{path.name}.*{cause}"):
        load(path)


def test_a_new_process_loads_the_model_without_pickle(forest, path):
    script = f"""
import sys, torchens
events = set()
sys.addaudithook(lambda event, _: events.add(event))
model = torchens.load(sys.argv[1])
assert "pickle.find_class" not in events
print([model.oob_score_, model.predict_proba({X[::9].tolist()}).tolist()])
"""
    root = Path(torchens.__file__).parents[1]
    output = subprocess.check_output([sys.executable, "-c", script, path], cwd=root)
    assert json.loads(output) == [forest.oob_score_, forest.cpu().predict_proba(X[::9]).tolist()]


def test_a_loaded_model_no_longer_needs_its_file(forest, path, device):
    loaded = load(path, device)
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))
    assert_array_equal(loaded.predict_proba(X), forest.predict_proba(X))
    assert_array_equal(loaded.oob_decision_function_, forest.oob_decision_function_)


def test_a_newer_format_is_refused(path):
    header, tensors = read(path)
    assert (header["format_version"], header["written_by"]) == (1, torchens.__version__)
    write(path, header | {"format_version": 2}, tensors)
    assert_refused(path, "version 2.*upgrade")


@pytest.mark.parametrize("length", [0, 5, 100, -100, -1])
def test_a_truncated_file_is_refused(path, length):
    path.write_bytes(path.read_bytes()[:length])
    assert_refused(path, "cut short")


def test_other_kinds_of_file_are_refused(forest, path):
    path.write_bytes(pickle.dumps(forest))
    assert_refused(path, "not a model file")
    save_file({"weight": torch.ones(3)}, path)
    assert_refused(path, "torchens did not write it")
    path.unlink()
    with pytest.raises(FileNotFoundError, match=path.name):
        load(path)


@pytest.mark.parametrize("name", ["Path", "pathlib.Path", "load", "PackedTrees", 7])
def test_a_file_can_name_only_our_estimators(path, name):
    header, tensors = read(path)
    header["model"]["class"] = [name, {"dict": []}]
    write(path, header, tensors)
    assert_refused(path)


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        pytest.param("links", lambda links: links.clamp(max=0), id="loop"),
        pytest.param("links", lambda links: links.where(links < 0, 10**6), id="no such node"),
        pytest.param("links", lambda links: links.where(links > 0, -(2**31)), id="no such leaf"),
        pytest.param("links", lambda links: links.long(), id="another dtype"),
        pytest.param("feature", lambda feature: feature + 4, id="no such column"),
        pytest.param("feature", lambda feature: feature - 4, id="negative column"),
        pytest.param("threshold", lambda threshold: threshold[1:], id="too short"),
        pytest.param("node_starts", lambda starts: starts.flip(0), id="reversed starts"),
        pytest.param("value_starts", lambda starts: starts + 1, id="shifted starts"),
        pytest.param("values", lambda values: values[:, :2].clone(), id="too narrow"),
        pytest.param("_extra_state", lambda text: text[:-3], id="broken description"),
    ],
)
def test_damaged_trees_are_refused(path, name, damage):
    header, tensors = read(path)
    key = f"members_.packed.{name}"
    write(path, header, tensors | {key: damage(tensors[key])})
    assert_refused(path)


def test_trees_deeper_than_the_file_says_are_refused(path):
    header, tensors = read(path)
    key = "members_.packed._extra_state"
    text = re.sub(rb'"depth",\d+', b'"depth",1', tensors[key].numpy().tobytes())
    write(path, header, tensors | {key: torch.tensor(list(text), dtype=torch.uint8)})
    assert_refused(path)


def test_a_file_that_lacks_any_tensor_is_refused(path):
    header, tensors = read(path)
    for lost in tensors:
        write(path, header, {name: tensor for name, tensor in tensors.items() if name != lost})
        assert_refused(path)


def test_boosting_needs_a_weight_for_every_member(path):
    AdaBoostClassifier(n_estimators=4).fit(X, Y).save(path)
    header, tensors = read(path)
    write(path, header, tensors | {"alphas_": tensors["alphas_"][:2]})
    assert_refused(path)


def test_a_single_tree_cannot_hold_several(forest, path):
    _, several = read(path)
    forest.estimators_[0].save(path)
    header, tensors = read(path)
    swapped = {name.replace("members_.packed", "trees_"): part for name, part in several.items()}
    write(path, header, tensors | {n: t for n, t in swapped.items() if n.startswith("trees_")})
    assert_refused(path)


def test_a_file_cannot_pass_for_another_kind_of_model(forest, path):
    header, _ = read(path)
    forest.estimators_[0].save(path)
    write(path, header, read(path)[1])
    assert_refused(path)


@pytest.mark.parametrize("error", [OSError("No space left on device"), KeyboardInterrupt()])
def test_a_failed_save_leaves_the_old_file_and_nothing_else(path, monkeypatch, error):
    def fail(_):
        raise error

    before = path.read_bytes()
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(type(error)):
        DecisionTreeClassifier().fit(X, Y).save(path)
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


def test_an_unusable_path_is_named(forest, tmp_path):
    with pytest.raises(FileNotFoundError, match=r"no folder .*absent"):
        forest.save(tmp_path / "absent" / "model")
    with pytest.raises(OSError, match="it is a folder"):
        forest.save(tmp_path)
    assert not list(tmp_path.iterdir())


@posix_only
def test_permissions_are_those_of_any_new_file_and_then_are_kept(forest, path):
    path.with_name("plain").touch()
    assert path.stat().st_mode == path.with_name("plain").stat().st_mode
    path.chmod(0o640)
    forest.save(path)
    assert stat.S_IMODE(path.stat().st_mode) == 0o640


@posix_only
def test_saving_writes_through_a_link(path):
    link = path.with_name("latest")
    link.symlink_to(path)
    DecisionTreeClassifier().fit(X, Y).save(link)
    assert link.is_symlink()
    assert type(load(path)) is DecisionTreeClassifier


PAIRS = {
    "bool": np.array([False, True]),
    "uint64": np.array([2**64 - 2, 2**64 - 1], np.uint64),
    "float16": np.array([-1, 2], np.float16),
    "text": np.array(["", "Zürich 🙂"]),
    "variable text": np.array(["a", "b"], np.dtypes.StringDType()),
    "bytes": np.array([b"a", b"\xff"]),
    "huge": np.array([2**70, 2**70 + 1]),
    "nanoseconds": np.array([1, 2], "datetime64[ns]"),
    "durations": np.array([1, 2], "timedelta64[h]"),
    "date": np.array([date(1, 1, 1), date(2024, 2, 29)]),
    "datetime": np.array([datetime(2024, 1, 1), datetime(2024, 1, 1, microsecond=1)]),
    "time": np.array([time(9), time(17)]),
    "timedelta": np.array([timedelta(1), timedelta(7)]),
    "decimal": np.array([Decimal(1), Decimal(2)]),
    "uuid": np.array([uuid.UUID(int=1), uuid.UUID(int=2)]),
    "enum": np.array(list(enum.Enum("Colour", "BLUE RED"))),
    "nullable": pd.Series([1, 2], dtype="Int8"),
    "categorical": pd.Series(pd.Categorical(["a", "b"], ["z", "b", "a"])),
    "pd.cut": pd.Series(pd.cut([1, 7], [0, 5, 10])),
    "zoned": pd.Series(pd.date_range("2024-01-01", periods=2, tz="Asia/Tokyo")),
    "period": pd.Series(pd.period_range("2024-01", periods=2, freq="M")),
    "polars": pl and pl.Series(["a", "b"], dtype=pl.Enum(["b", "a"])),
}


@pytest.mark.parametrize("kind", names_of(PAIRS))
def test_every_type_of_category_survives(kind, tmp_path):
    frame = (pl if kind == "polars" else pd).DataFrame({"x": PAIRS[kind]})
    DecisionTreeClassifier(categorical_features=["x"]).fit(frame, [0, 1]).save(tmp_path / "model")
    assert load(tmp_path / "model").predict(frame[::-1]).tolist() == [1, 0]


@pytest.mark.parametrize("kind", names_of(kind for kind in PAIRS if kind != "enum"))
def test_every_type_of_label_survives(kind, tmp_path):
    model = DecisionTreeClassifier().fit([[0], [1]], PAIRS[kind])
    model.save(tmp_path / "model")
    loaded = load(tmp_path / "model")
    assert_array_equal(loaded.predict([[0], [1]]), model.predict([[0], [1]]), strict=True)
    assert loaded.score([[0], [1]], PAIRS[kind]) == 1


def test_labels_that_only_their_own_class_can_rebuild_are_refused(tmp_path):
    with pytest.raises(TypeError, match=r"Cannot save <Colour\.BLUE"):
        DecisionTreeClassifier().fit([[0], [1]], PAIRS["enum"]).save(tmp_path / "model")


@pytest.mark.parametrize("columns", ["b", ("b",), {"b"}, pd.Index(["b"]), np.array([False, True])])
def test_settings_survive_in_any_form_that_fit_takes(columns, tmp_path):
    frame, y = pd.DataFrame({"a": 0.0, "b": np.arange(60) % 6}), np.arange(60) % 2
    model = AdaBoostClassifier(n_estimators=np.int64(1), categorical_features=columns)
    model.set_params(random_state=np.random.default_rng(0), device=torch.device("cpu"))
    model.fit(frame, y).save(tmp_path / "model")
    assert load(tmp_path / "model").fit(frame, y).score(frame, y) == 1


@pytest.mark.parametrize(
    "model",
    [
        RandomForestClassifier(4),
        AdaBoostClassifier(n_estimators=4),
        AdaBoostClassifier(RandomForestClassifier(2, max_depth=1), n_estimators=4),
    ],
    ids=["tree", "stump", "forest"],
)
def test_a_member_saves_alone(model, tmp_path):
    model.set_params(random_state=0).fit(X, np.array(["ash", "elm", "oak"])[Y])
    model.save(tmp_path / "whole")
    load(tmp_path / "whole").estimators_[2].save(tmp_path / "member")
    assert_array_equal(load(tmp_path / "member").predict(X), model.predict_members(X)[2])
    assert (tmp_path / "member").stat().st_size < (tmp_path / "whole").stat().st_size
