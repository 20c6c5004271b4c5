"""A workbook gives its CSV twin's values, or a message that names the sheet, row and column."""

from datetime import date, datetime, time, timedelta
from zipfile import ZipFile

import pytest

pytest.importorskip("polars", reason="polars, which reads the files, is not installed.")

import xlsxwriter

from tests.cli.test_commands import FIT, frame, run  # noqa: F401
from tests.cli.test_reading import FEATURES
from torchens.cli.examples import training_examples
from torchens.cli.options import Dialect, Roles

# ruff: noqa: F811
CLEAN = [
    ["town", "size", "seen", "y"],
    ["Zürich", 1250.5, date(2024, 1, 31), "a"],
    ["Bern", None, date(2024, 2, 1), "b"],
    ["Lima", -3, date(2023, 12, 5), "a"],
]
NOTES = [["Exported on Monday"], ["All sizes in metres", "see the manual"]]


def save(path, sheets, merged=(), hidden=(), **options):
    """`sheets` are rows by name. A cell that starts with # becomes a formula's error."""
    with xlsxwriter.Workbook(path, {"default_date_format": "d/m/yy", **options}) as book:
        clock, duration = (book.add_format({"num_format": f}) for f in ("hh:mm", "[h]:mm"))
        for name, rows in sheets.items():
            sheet = book.add_worksheet(name)
            for cells in merged:
                sheet.merge_range(cells, "", book.add_format())
            if name in hidden:
                sheet.hide()
            for i, row in enumerate(rows):
                for j, cell in enumerate(row):
                    if str(cell).startswith("#"):
                        sheet.write_formula(i, j, "=1/0", None, cell)
                    else:
                        sheet.write(i, j, cell, {time: clock, timedelta: duration}.get(type(cell)))


@pytest.fixture
def read(tmp_path):
    def read(sheets, dialect=None, **options):
        path = tmp_path / "book.xlsx"
        save(path, sheets if isinstance(sheets, dict) else {"Data": sheets}, **options)
        return training_examples(path, dialect or Dialect(), Roles("y"))

    return read


def changed(**cells):
    """The clean rows with some cells replaced, as in B2=5."""
    rows = [list(row) for row in CLEAN]
    for (letter, digit), value in cells.items():
        rows[int(digit) - 1]["ABCD".index(letter)] = value
    return rows


def column(*cells):
    return [["x", "y"], *([cell, "a"] for cell in cells)]


TWINS = {
    "clean": (CLEAN, {}),
    "dates from 1904": (CLEAN, {"date_1904": True}),
    "notes around": ({"Notes": NOTES, "Empty": [], "Data": CLEAN, "More": NOTES}, {}),
    "hidden copy": ({"Data": CLEAN, "Old": CLEAN[:2]}, {"hidden": ["Old"]}),
    "merged title": ([["Sales"], [], *CLEAN], {"merged": ["A1:D1"]}),
    "offset": ([[]] * 120 + [[None, *row] for row in CLEAN], {}),
    "empty rows": ([CLEAN[0], [], *CLEAN[1:3], [" "], CLEAN[3]], {}),
    "side note": ([CLEAN[0], [*CLEAN[1], None, "checked"], *CLEAN[2:], [None] * 5 + ["end"]], {}),
    "tall header": ([CLEAN[0], [], *CLEAN[1:]], {"merged": ["A1:A2", "B1:B2", "C1:C2", "D1:D2"]}),
    "grouped header": (
        [["town", "Measured", None, "y"], [None, "size", "seen"], *CLEAN[1:]],
        {"merged": ["A1:A2", "B1:C1", "D1:D2"]},
    ),
    "error": (changed(B3="#DIV/0!"), {}),
    "n/a": (changed(B3="n/a"), {}),
    "number as text": (changed(B2=" 1,250.5"), {}),
    "decimal comma as text": (changed(B2="1250,5"), {}),
    "date as text": (changed(C2="31.01.2024"), {}),
    "spaces and case": (changed(A2="Zürich ", D1=" Y"), {}),
}


@pytest.mark.parametrize("twin", TWINS)
def test_twins_of_a_clean_workbook_read_alike(read, twin):
    sheets, options = TWINS[twin]
    features, target, _ = read(sheets, **options)
    assert features.to_dict(as_series=False) == FEATURES
    assert target.to_list() == ["a", "b", "a"]


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        ([0.1 + 0.7, 1e-300, 1e300], [0.1 + 0.7, 1e-300, 1e300]),
        ([1.234, "5,5", "1.234"], [1.234, 5.5, 1234]),
        ([True, False, None, "n/a"], [True, False, None, None]),
        (["007", "012", 100], ["007", "012", "100"]),
        (["a", "b", "c", 4], ["a", "b", "c", "4"]),
        ([datetime(2024, 1, 2, 3, 4, 5)], [datetime(2024, 1, 2, 3, 4, 5)]),
        ([time(9, 30), "10:00"], [34_200, 36_000]),
        ([timedelta(days=2, minutes=1)], [172_860]),
    ],
)
def test_cells_keep_their_values(read, cells, values):
    assert read(column(*cells)).features["x"].to_list() == values


def test_a_merged_cell_stands_for_each_of_its_rows(read):
    features = read(column("Bern", None, None, "Lima"), merged=["A2:A3"]).features
    assert features["x"].to_list() == ["Bern", "Bern", None, "Lima"]


def test_a_sheet_can_be_named(read):
    sheets = {"Train": column(1), "Test": column(2)}
    assert read(sheets, Dialect(sheet="test")).features["x"].to_list() == [2]
    with pytest.raises(ValueError, match="no sheet 'Other', only 'Train', 'Test'"):
        read(sheets, Dialect(sheet="Other"))


@pytest.mark.parametrize(
    ("sheets", "merged", "message"),
    [
        ([], [], "the workbook is empty"),
        (CLEAN[:1], [], "sheet 'Data': the table has no rows"),
        ({"A": CLEAN, "B": CLEAN}, [], "several sheets have 'y' .* --sheet with one of 'A', 'B'"),
        ({"A": NOTES, "B": NOTES}, [], "no sheet has 'y'"),
        (changed(B1="town"), [], "sheet 'Data': row 1 names the column 'town' twice"),
        (changed(B1=None), [], "sheet 'Data': column B has values, but no name"),
        ([[], *changed(B3="tiny")], [], "sheet 'Data': row 4, column 'size': 'tiny' is not a num"),
        (changed(B3=date(2024, 5, 1)), [], "row 3, column 'size': '2024-05-01' is not a number"),
        (changed(C3=45323), [], "row 3, column 'seen': '45323' is not a date"),
        (column(*range(45_000, 45_030)), [], "row 2, column 'x': '45000' may be a date"),
        (column(1.5, "1,234"), [], "row 3, column 'x': '1,234' may have a decimal or a thousands"),
        (CLEAN, ["A3:B3"], "row 3: one merged cell spans the columns 'town' to 'size'"),
        ([*column(*range(1, 8)), [28, "Total"]], [], "row 9 looks like a row of totals"),
    ],
)
def test_faults_are_named(read, sheets, merged, message):
    with pytest.raises(ValueError, match=message):
        read(sheets, merged=merged)


@pytest.mark.parametrize("result", [0, ""])  # As XlsxWriter and openpyxl leave it.
def test_a_formula_must_have_been_calculated_if_its_column_is_used(tmp_path, result):
    with xlsxwriter.Workbook(path := tmp_path / "book.xlsx") as book:
        book.add_worksheet("Notes").write_formula("A2", "=1+1", None, 2)
        sheet = book.add_worksheet("Data")
        for i, row in enumerate([["x", "twice", "y"], [1, 2, "a"], [3, None, "b"]]):
            sheet.write_row(i, 0, row)
        sheet.write_formula("B3", "=2*A3", None, result)
    with pytest.raises(ValueError, match="row 3, column 'twice': the formula was never calculated"):
        training_examples(path, Dialect(), Roles("y"))
    assert training_examples(path, Dialect(), Roles("y", drop=["twice"])).features.shape == (2, 1)


def test_a_formula_gives_its_saved_result(tmp_path):
    with xlsxwriter.Workbook(path := tmp_path / "book.xlsx") as book:
        sheet = book.add_worksheet()
        sheet.write_row(0, 0, ["x", "y"])
        for i in range(2):
            sheet.write_formula(i + 1, 0, f"=2*{i}", None, 2 * i)
            sheet.write(i + 1, 1, "a")
    assert training_examples(path, Dialect(), Roles("y")).features["x"].to_list() == [0, 2]


def test_an_opendocument_spreadsheet(tmp_path):
    word = '<table:table-cell office:value-type="string" office:string-value="{}"/>'.format
    number = '<table:table-cell office:value-type="float" office:value="1.234"/>'
    rows = [word("x") + word("y"), number + word("a")]
    body = "".join(f"<table:table-row>{row}</table:table-row>" for row in rows)
    with ZipFile(path := tmp_path / "book.ods", "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
        archive.writestr("content.xml", f'<table:table table:name="Data">{body}</table:table>')
    assert training_examples(path, Dialect(), Roles("y")).features.rows() == [(1.234,)]


def test_the_commands_treat_a_workbook_as_its_csv_twin(run, frame):
    save("table.xlsx", {"Notes": NOTES, "Data": [frame.columns, *frame.rows()]})
    commands = [FIT, "predict model table.csv --proba", "evaluate model table.csv --json"]
    expected = [run(command) for command in commands]
    assert [run(command.replace(".csv", ".xlsx")) for command in commands] == expected
    assert (
        "sheet 'Notes': the table has no rows"
        in run("predict model table.xlsx --sheet Notes", 1).err
    )
