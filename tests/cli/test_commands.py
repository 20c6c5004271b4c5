"""The commands, run as a user would, against the same models fitted in Python."""

import csv
import io
import json
import os
import shlex
import subprocess
import sys
from datetime import date, timedelta
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from sklearn import metrics

import torchens
from tests.optional import pl
from torchens.cli import main

FIT = "fit table.csv --target label --model forest --set n_estimators=15 --out model"
ROOT = Path(torchens.__file__).parents[1]


class Result(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def rows(self):
        return list(csv.reader(io.StringIO(self.out)))


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    pytest.importorskip("polars", reason="polars, which the commands use, is not installed.")
    monkeypatch.chdir(tmp_path)

    def run(command, status=0):
        with pytest.raises(SystemExit) as stop:
            main(shlex.split(command))
        result = Result(stop.value.code, *capsys.readouterr())
        assert result.status == status, result.err
        return result

    return run


@pytest.fixture
def frame(tmp_path):
    rng = np.random.default_rng(0)
    size, code = rng.normal(size=120).round(3), rng.choice(["007", "012", "100"], size=120)
    frame = pl.DataFrame(
        {
            "size": size,
            "code": code,
            "day": [date(2024, 1, 1) + timedelta(int(n)) for n in rng.integers(99, size=120)],
            "member": rng.random(120) < 0.5,
            "label": np.where(size + 2 * (code == "007") > rng.normal(0.7, 0.3, 120), "yes", "no"),
        }
    )
    frame.write_csv(tmp_path / "table.csv")
    frame.write_parquet(tmp_path / "table.parquet")
    return frame


def test_dates_that_begin_with_a_short_year_are_read_so_in_one_row(run):
    days = [date(2024, 1, 1) + timedelta(n) for n in range(90)]
    rows = "".join(f"{day:%y-%m-%d},{'early' if day.month == 1 else 'late'}\n" for day in days)
    Path("table.csv").write_text(f"day,label\n{rows}")
    Path("one.csv").write_text("day\n24-01-25\n")
    run(f"{FIT} --date-format %y-%m-%d")
    assert run("predict model one.csv").rows == [["label"], ["early"]]


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_fit_and_predict_equal_the_python_interface(run, frame, suffix):
    options = "--model forest --set n_estimators=15 --seed 3"
    report = run(f"fit table.{suffix} --target label {options}").out
    features = frame.drop("label")
    forest = torchens.RandomForestClassifier(n_estimators=15, oob_score=True, random_state=3)
    forest.fit(features, frame["label"])
    assert f"Out-of-bag accuracy: {forest.oob_score_:.4f}" in report
    assert "Numbers (1): size\nCategories (1): code\nDates (1): day\nBooleans (1): member" in report
    for table in ["table.csv", "table.parquet"]:
        header, *rows = run(f"predict table-forest.safetensors {table} --proba").rows
        assert header == ["no", "yes"]
        np.testing.assert_allclose(np.float64(rows), forest.predict_proba(features), atol=1e-6)
    assert run("predict table-forest.safetensors table.csv --out labels.csv").out == ""
    assert pl.read_csv("labels.csv")["label"].to_list() == forest.predict(features).tolist()


@pytest.mark.parametrize("options", ["--model adaboost", "--set bootstrap=false"])
def test_without_bags_rows_are_held_out_but_the_model_sees_all(run, frame, options):
    assert "Held-out accuracy: " in run(f"{FIT} {options}").out
    model, features = torchens.load("model"), frame.drop("label")
    twin = type(model)(**model.get_params(deep=False) | {"log_dir": None})
    twin.fit(features, frame["label"])
    np.testing.assert_allclose(model.predict_proba(features), twin.predict_proba(features))
    assert len(list(Path("runs").iterdir())) == 1


@pytest.mark.usefixtures("hasty_portfolio")
@pytest.mark.parametrize(
    ("options", "name"), [("", "auto"), ("--model stack --set boosting__n_estimators=9", "stack")]
)
def test_mixed_ensembles_are_scored_by_their_leaderboard(run, frame, options, name):
    report = run(f"fit table.csv --target label --set cv=2 {options}")
    model = torchens.load(f"table-{name}.safetensors")
    board = model.leaderboard()
    assert f"Out-of-fold accuracy: {board.ensemble.score:.4f}" in report.out
    assert repr(board) in report.out
    assert repr(board) in run(f"inspect table-{name}.safetensors").out
    assert "again" not in report.err
    assert len(list(Path("runs").iterdir())) == 1
    assert model.score(frame, frame["label"]) > 0.85


def test_a_network(run, frame):
    run("fit table.csv --target label --model mlp --set epochs=10 --set lr=0.03 --out model")
    assert json.loads(run("evaluate model table.csv --json").out)["accuracy"] > 0.8


def test_one_row_is_typed_by_the_model(run, frame):
    run(FIT)
    Path("one.csv").write_text("MEMBER;day;code;size;note\nTRUE;2024-01-05;100;0,5;hi\n")
    row = pl.DataFrame({"size": 0.5, "code": "100", "day": date(2024, 1, 5), "member": True})
    _, printed = run("predict model one.csv --proba").rows
    expected = torchens.load("model").predict_proba(row)[0]
    np.testing.assert_allclose(np.float64(printed), expected, atol=1e-6)
    Path("one.csv").write_text("member,day,code,size\n1,45296,100,0.5\n")
    assert "line 2, column 'day': '45296'" in run("predict model one.csv", status=1).err
    assert run("predict model one.csv --proba --date-format serial").rows[1] == printed


def test_one_column_cannot_stand_for_two(run):
    Path("table.csv").write_text("t,T,label\n0,1,a\n1,0,b\n")
    run(FIT)
    Path("new.csv").write_text("t\n0\n")
    assert "only one column for 't' and 'T'" in run("predict model new.csv", status=1).err


def test_classification_scores_equal_scikit_learns(run, frame):
    run(f"{FIT} --set max_depth=2")
    model, features, truth = torchens.load("model"), frame.drop("label"), frame["label"].to_numpy()
    labels, probabilities = model.predict(features), model.predict_proba(features)[:, 1]
    expected = {
        "rows": 120,
        "accuracy": metrics.accuracy_score(truth, labels),
        "balanced_accuracy": metrics.balanced_accuracy_score(truth, labels),
        "log_loss": metrics.log_loss(truth, probabilities),
        "roc_auc": metrics.roc_auc_score(truth, probabilities),
    }
    scores = json.loads(run("evaluate model table.csv --json").out)
    assert scores == pytest.approx(expected, rel=1e-5)
    frame.rename({"label": "answer"}).write_csv("renamed.csv")
    assert f"{expected['accuracy']:.4f}" in run("evaluate model renamed.csv --target answer").out


def test_unknown_labels_are_wrong_and_missing_ones_left_out(run):
    Path("table.csv").write_text("x,label\n" + "0,1\n9,2\n" * 10)
    run(FIT)
    Path("new.csv").write_text("x,label\n0,1.0\n9,2\n9,3\n0,2\n0,NA\n")
    scores = json.loads(run("evaluate model new.csv --json").out)
    assert (scores["rows"], scores["accuracy"]) == (4, 0.5)


def test_regression(run, frame):
    assert "Task: regression" in run("fit table.csv --target size --model forest --out model").out
    predictions = np.float64(run("predict model table.csv").rows[1:])[:, 0]
    errors = predictions - frame["size"].to_numpy()
    expected = {
        "rows": 120,
        "r2": 1 - (errors**2).mean() / frame["size"].var(ddof=0),
        "rmse": np.sqrt((errors**2).mean()),
        "mae": np.abs(errors).mean(),
    }
    scores = json.loads(run("evaluate model table.csv --json").out)
    assert scores == pytest.approx(expected, rel=1e-5)
    assert "needs a classifier" in run("predict model table.csv --proba", status=1).err


@pytest.mark.parametrize("model", ["forest", "adaboost", "extra-trees", "bagging"])
@pytest.mark.parametrize("rows", ["0,a\n", "0,a\n1,b\n", "0,a\n" * 9 + "1,b\n"])
def test_tiny_tables(run, model, rows):
    Path("table.csv").write_text(f"x,label\n{rows}")
    run(f"{FIT} --model {model}")
    assert run("predict model table.csv").rows[1] == ["a"]


def test_users_text_stays_text(run):
    labels = {"=1+1": "'=1+1", "-5": "-5", "-2+3": "'-2+3", "a\x1b[2Jb": r"a\x1b[2Jb", "c,d": "c,d"}
    labels["e;=1"] = "e;'=1"
    table = pl.DataFrame({"x\x07": [*range(6)] * 8, "@label": [*labels] * 8})
    table.write_csv("table.csv")
    report = run(f"{FIT} --target @label").out + run("inspect model").out
    assert report.replace("\n", "").isprintable()
    expected = [["'@label"], *([text] for text in labels.values())]
    assert run("predict model table.csv").rows[:7] == expected
    assert run("predict model table.csv --proba").rows[0] == [labels[k] for k in sorted(labels)]
    Path("new.csv").write_text("x\x07\n\x1b[2J\n")
    assert r"column 'x\x07': '\x1b[2J'" in run("predict model new.csv", status=1).err
    Path("new.csv").write_text("\x1b[2J\n1\n")
    assert r"columns are \x1b[2J" in run("predict model new.csv", status=1).err


def test_inspect(run, frame):
    run(FIT)
    report, model = run("inspect model").out, torchens.load("model")
    lines = [line.split() for line in report.splitlines()]
    assert f"RandomForestClassifier (15 members, {Path('model').stat().st_size:,} bytes)" in report
    assert "Target: label\nClasses (2): no, yes" in report
    assert ["n_estimators", "15"] in lines
    top = lines[lines.index(["Top", "importances:"]) + 1]
    importances = model.feature_importances_
    assert top == [frame.columns[importances.argmax()], f"{importances.max():.4f}"]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("fit absent.csv --target label --out model", "absent.csv: No such file"),
        (f"{FIT} --target price", "no column 'price'"),
        (f"{FIT} --drop price", "no column 'price'"),
        (f"{FIT} --model magic", "auto, stack, boosting, forest"),
        (f"{FIT} --task regression", "line 2, column 'label'"),
        (f"{FIT} --set depth", "KEY=VALUE"),
        (f"{FIT} --set max_dept=3", "no setting 'max_dept'. Did you mean max_depth?"),
        (f"{FIT} --set n_estimators=-1", "n_estimators"),
        (f"{FIT} --set max_depth=deep", "max_depth"),
        (f"{FIT} --out ./table.csv", "is an input"),
        (f"{FIT} --out absent/../table.csv", "is an input"),
        (f"{FIT} --out ~/table.csv", "is an input"),
        (f"{FIT} --out soft", "is an input"),
        (f"{FIT} --out hard", "is an input"),
        (f"{FIT} --out runs", "both the model's file and a folder of logs"),
        (f"{FIT} --log-dir table.csv/logs", "a file is in the way"),
        (f"{FIT} --encoding klingon", "no text encoding called 'klingon'"),
        ("predict ~/model table.csv --out model", "is an input"),
        (f"{FIT} --out absent/model", "Cannot write"),
        (f"{FIT} --out .", "Cannot write"),
        ("predict model table.csv --out model", "is an input"),
        ("predict model table.csv", "model"),
        ("inspect absent", "absent"),
    ],
)
def test_bad_input_gives_one_message_and_harms_no_file(run, frame, command, message, monkeypatch):
    monkeypatch.setenv("HOME", str(Path.cwd()))
    Path("soft").symlink_to("table.csv")
    Path("hard").hardlink_to("table.csv")
    Path("model").write_text("precious")
    result = run(command, status=1)
    assert result.out == ""
    assert result.err.count("Error: ") == 1
    assert message in result.err.splitlines()[-1]
    assert Path("model").read_text() == "precious"
    assert Path("table.csv").read_text() == frame.write_csv()


def test_output_cannot_be_appended_to_an_input(run, frame, monkeypatch):
    with Path("table.csv").open("a") as table, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", table)
        assert "redirected to an input" in run("predict model table.csv", status=1).err


def test_ctrl_c(run, frame, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(torchens.RandomForestClassifier, "fit", interrupt)
    assert run(FIT, status=130).err.endswith("Interrupted.\n")
    assert not Path("model").exists()


@pytest.mark.usefixtures("hasty_portfolio")
def test_a_fit_beyond_memory_says_what_it_needs(run, frame, monkeypatch):
    monkeypatch.setattr("torchens.data.limits._SURELY_THERE", 0)
    monkeypatch.setattr("torchens.data.limits._memory", lambda: 1)
    assert "Error: This fit needs at least" in run(FIT, 1).err


def test_demo(run):
    report = run("demo").out
    lines, model = report.splitlines(), torchens.load("demo.safetensors")
    scores = {name: float(score) for name, score, _ in (ln.rsplit(None, 2) for ln in lines[3:8])}
    assert 0.85 < scores["Decision stump"] < min(scores["AdaBoost"], scores["Random forest"])
    assert scores["Automatic ensemble"] > 0.93
    assert repr(model.leaderboard()) in report
    assert model.classes_.tolist() == ["benign", "malignant"]
    assert len(list(Path("runs").glob("*/events.out.tfevents.*"))) >= 2
    assert lines[-1].endswith(" --logdir runs")


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "torchens", "fit", "--help"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    imported = {line.split()[-1] for line in result.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "polars", "sklearn", "numpy"}
    assert "--target" in result.stdout


def test_a_closed_pipe_gives_one_message(run, frame, monkeypatch):
    run(FIT)
    reading, writing = os.pipe()
    os.close(reading)
    with os.fdopen(writing, "w") as pipe, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", pipe)
        assert "output was closed" in run("predict model table.csv", status=1).err


def test_version(capsys):
    with pytest.raises(SystemExit) as stop:
        main(["--version"])
    assert stop.value.code == 0
    assert capsys.readouterr().out == f"torchens {torchens.__version__}\n"


def test_a_model_fitted_on_arrays_takes_columns_in_order(run):
    torchens.DecisionTreeClassifier().fit([[0, 5], [1, 5]], [7, 8]).save("model")
    Path("table.csv").write_text("a,b\n1,0\n0,1\n")
    assert run("predict model table.csv").out == "prediction\n8\n7\n"
    assert "--target" in run("evaluate model table.csv", status=1).err
    Path("table.csv").write_text("1,0\n0,1\n")
    assert "row of column names" in run("predict model table.csv", status=1).err


def test_columns_without_levels_are_ignored_at_prediction(run):
    rows = "".join(f"row{i},,{i % 2},{'ab'[i % 2]}\n" for i in range(300))
    Path("table.csv").write_text(f"id,empty,x,label\n{rows}")
    run(FIT)
    Path("new.csv").write_text("id,empty,x\nrow0,word,1\n,5,0\n")
    assert run("predict model new.csv").out == "label\nb\na\n"


def test_unusual_parquet_types(run):
    columns = {"raw": [b"\xff", b"x"], "wait": [timedelta(1), timedelta(2)], "label": ["u", "v"]}
    table = pl.concat([pl.DataFrame(columns, schema_overrides={"label": pl.Categorical})] * 6)
    table.write_parquet("table.parquet")
    fit = "fit table.parquet --target label --model forest --out model"
    run(fit)
    assert run("predict model table.parquet").out == "label\n" + "u\nv\n" * 6
    assert "row 1, column 'label': 'u'" in run(f"{fit} --task regression", status=1).err
    assert "'wait' holds Duration" in run(f"{fit} --category wait", status=1).err


def test_export_needs_no_table(run, frame):
    runtime = pytest.importorskip("onnxruntime", reason="ONNX Runtime is not installed.")
    model = torchens.DecisionTreeClassifier(max_depth=3).fit(frame, "label")
    model.save("model.safetensors")
    assert "is an input" in run("export model.safetensors --out model.safetensors", status=1).err
    assert "model.onnx" in run("export model.safetensors").out
    x = model.encode(frame).numpy(force=True)
    probabilities, _ = runtime.InferenceSession("model.onnx").run(None, {"x": x})
    np.testing.assert_allclose(probabilities, model.predict_proba(frame), atol=1e-5)


def test_evaluate_refuses_a_row_of_totals(run):
    rows = "shop,size,y\n" + "".join(f"s{i % 3},{i},{i + 0.25}\n" for i in range(1, 13))
    Path("sales.csv").write_text(rows)
    run("fit sales.csv --target y --model forest --out model")
    Path("sales.csv").write_text(rows + "Total,78,81\n")
    assert "line 14 looks like a row of totals" in run("evaluate model sales.csv", status=1).err
