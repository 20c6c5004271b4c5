"""The published results that need no data files. The script checks each against its tolerance."""

import runpy
import sys
from pathlib import Path

import pytest

from tests.optional import needs_polars

pytestmark = needs_polars

SCRIPT = Path(__file__).parents[1] / "scripts" / "reproduce"


def reproduce(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["reproduce", *arguments])
    with pytest.raises(SystemExit) as end:
        runpy.run_path(str(SCRIPT), run_name="__main__")
    return end.value.code


def test_the_textbook_and_iris_values_are_in_range(monkeypatch, capsys):
    assert reproduce(monkeypatch, "--repeats", "2") == 0
    assert "31 of 31 checked values are in range" in capsys.readouterr().out


def test_a_missing_table_is_named(monkeypatch, capsys, tmp_path):
    assert reproduce(monkeypatch, "breiman", "--data", str(tmp_path)) == 2
    assert "glass.parquet" in capsys.readouterr().err
