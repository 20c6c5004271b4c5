"""A file as people save it gives the clean file's values, or a message that locates the fault."""

from datetime import datetime

import pytest

pytest.importorskip("polars", reason="polars, which reads the files, is not installed.")

import polars as pl

from torchens.cli.columns import ColumnReader
from torchens.cli.examples import training_examples
from torchens.cli.options import Dialect, Roles
from torchens.cli.tables import read_sheet
from torchens.cli.targets import infer_task

CLEAN = "town,size,seen,y\nZürich,1250.5,2024-01-31,a\nBern,,2024-02-01,b\nLima,-3,2023-12-05,a\n"
FEATURES = {
    "town": ["Zürich", "Bern", "Lima"],
    "size": [1250.5, None, -3.0],
    "seen": [datetime(2024, 1, 31), datetime(2024, 2, 1), datetime(2023, 12, 5)],
}
SEMICOLONS = CLEAN.replace(",", ";")
TWINS = {
    "clean": CLEAN,
    "semicolons": SEMICOLONS,
    "tabs": CLEAN.replace(",", "\t"),
    "byte-order mark": "\ufeff" + CLEAN,
    "utf-16": CLEAN.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
    "utf-16, big end first": ("\ufeff" + CLEAN).encode("utf-16-be"),
    "separator line": "sep=;\n" + SEMICOLONS,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "spaces": CLEAN.replace(",", " , "),
    "question mark": CLEAN.replace(",,", ",?,"),
    "n/a": CLEAN.replace(",,", ",n/a,"),
    "NA": CLEAN.replace(",,", ",NA,"),
    "spreadsheet error": CLEAN.replace(",,", ",#DIV/0!,"),
    "error in German": CLEAN.replace(",,", ",#WERT!,"),
    "newer error": CLEAN.replace(",,", ",#SPILL!,"),
    "trailing minus": CLEAN.replace(",-3", ",3-"),
    "thousands space": SEMICOLONS.replace("1250.5", "1\xa0250,5"),
    "no last line end": CLEAN.rstrip(),
    "decimal comma": SEMICOLONS.replace("1250.5", "1250,5"),
    "thousands point": SEMICOLONS.replace("1250.5", "1.250,5"),
    "money": CLEAN.replace("1250.5", '"$1,250.50"').replace(",-3", ",($3.00)"),
    "quotes": '"' + CLEAN.replace(",", '","').replace("\n", '"\n"')[:-1],
    "spaces around quotes": '"' + CLEAN.replace(",", '" , "').replace("\n", '" \n"')[:-1],
    "marks of direction": CLEAN.replace("1250.5", "\u202d1250.5\u202c"),
    "empty rows": CLEAN.replace("\n", "\n\n,,,\n"),
    "title": "Sales, by town\ny,,,\n\n" + CLEAN,
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "row numbers": "".join(f"{i or ''},{row}\n" for i, row in enumerate(CLEAN.splitlines())),
    "target in capitals": CLEAN.replace(",y\n", ",Y\n"),
}


@pytest.fixture
def read(tmp_path):
    def read(text, dialect=None, **options):
        path = tmp_path / "table.csv"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return training_examples(path, dialect or Dialect(), Roles("y", **options))

    return read


def table(*cells, separator="\t"):
    return "".join(f"{x}{separator}{y}\n" for x, y in [("x", "y"), *((x, "a") for x in cells)])


@pytest.mark.parametrize("twin", TWINS)
def test_twins_of_a_clean_file_read_alike(read, twin):
    features, target, _ = read(TWINS[twin])
    assert features.to_dict(as_series=False) == FEATURES
    assert target.to_list() == ["a", "b", "a"]


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["007", "12"], ["007", "12"]),
        (["05", "1.5"], [5.0, 1.5]),
        (["9007199254740993", "-1"], [2**53 + 1, -1]),
        (["12.5%", "1e2", "-inf"], [0.125, 100.0, -float("inf")]),
        (["35_000", "1_200_000"], [35_000, 1_200_000]),
        (["1,234", "1 234 567,5"], [1.234, 1234567.5]),
        (["TRUE", "false", "NA"], [True, False, None]),
        (["NA", "None", "DE", "?"], ["NA", "None", "DE", None]),
        (["13/02/24", "01/02/2024"], [datetime(2024, 2, 13), datetime(2024, 2, 1)]),
        (["2/13/2024 1:05 PM", "1/2/2024"], [datetime(2024, 2, 13, 13, 5), datetime(2024, 1, 2)]),
        (["01.02.2024", "3 Mar 2024"], [datetime(2024, 2, 1), datetime(2024, 3, 3)]),
        (["Friday, January 5th, 2024", "6JAN2024"], [datetime(2024, 1, 5), datetime(2024, 1, 6)]),
        (["Wed, 31 Jan 2024 10:00:00 GMT"], [datetime(2024, 1, 31, 10)]),
        (["Sept. 2, 2024 at 1:05 PM"], [datetime(2024, 9, 2, 13, 5)]),
        (["2024-03", "Apr 2024"], [datetime(2024, 3, 1), datetime(2024, 4, 1)]),
        (["2024年1月31日"], [datetime(2024, 1, 31)]),
        (["0:30", "12:05 AM", "1:00:01 pm", "100:00:00.5"], [1800, 300, 46801, 360000.5]),
        (["01234", "10115", "20095"], ["01234", "10115", "20095"]),
        (["10.0.0.1", "1.2.3", "2.0.0"], ["10.0.0.1", "1.2.3", "2.0.0"]),
        (["31.1.24", "20240201T101500Z"], [datetime(2024, 1, 31), datetime(2024, 2, 1, 10, 15)]),
        (["1st", "2nd", "3rd"], ["1st", "2nd", "3rd"]),
        (["E11.9", "I10.0", "J45.2"], ["E11.9", "I10.0", "J45.2"]),
        (["1 Elm St", "2 Oak St", "9 Ash Rd"], ["1 Elm St", "2 Oak St", "9 Ash Rd"]),
        (["36 months", "60 months"], ["36 months", "60 months"]),
        (["bern", "Genève", "Bern", "Gene\u0300ve", "Bern."], ["bern", "Genève"] * 2 + ["bern"]),
        (["AA", "Aa", "aa"], ["AA", "Aa", "aa"]),
        (["McDonald", "MCDONALD"], ["McDonald"] * 2),
        (["79,-", "12,50", "\u20133"], [79, 12.5, -3]),
        (["$ 65.50", "$ (46.00)", "$ -"], [65.5, -46, 0]),
        (["12,34,567", "1,000.5"], [1234567, 1000.5]),
        (["1/31/55", "2/1/49"], [datetime(1955, 1, 31), datetime(2049, 2, 1)]),
        (["2024-01-02T03:00:00+02:00"], [datetime(2024, 1, 2, 1)]),
        (["2024-01-02T03:00:00.5Z"], [datetime(2024, 1, 2, 3, 0, 0, 500_000)]),
    ],
)
def test_a_column_gets_the_type_of_its_values(read, cells, values):
    assert read(table(*cells)).features["x"].to_list() == values


@pytest.mark.parametrize(
    "labels",
    [
        "12B|7C|31A|4D",
        "2XL|3XL|4XL|XL",
        "2G|3G|4G",
        "9 Main Street|12 Main Street|3 Oak Ave",
        "5 elm st|12 rue de la paix|7 main road",
        "1. poor|2. fair|3. good",
        "<18|18-64|65+",
        "< 1 year|1 year|2 years|10+ years",
        ">200|>300|Norm",
        "0|1|2|3+",
        "192.168.25.165|192.168.253.186|192.168.224.34",
        "1.2|1.2.1|2.0|2.0.1",
        "28551|09580-1234|50658-1234|10001",
        "2011-12|2012-13|2013-14",
        "AaBb|AABB|aabb",
        "mPa|MPa|kPa",
    ],
)
def test_labels_with_digits_or_mixed_case_stay_as_they_are(read, labels):
    assert read(table(*labels.split("|"))).features["x"].to_list() == labels.split("|")


@pytest.mark.parametrize(
    ("name", "first", "step"),
    [
        ("Salary", 45_000, 1),
        ("zip_code", 45_000, 1),
        ("x", 45_000, 100),
        ("candidate", 30_000, 1),
        ("run_time", 30_000, 1),
    ],
)
def test_amounts_are_not_suspected_of_being_dates(read, name, first, step):
    numbers = [first + step * i for i in range(30)]
    assert read(table(*numbers).replace("x", name)).features[name].to_list() == numbers


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "the file is empty"),
        ("x,y\n\n", "no rows"),
        ("x,z\n1,2\n", "no column 'y'. Its columns are x, z"),
        ("y\n1\n", "no columns to learn from"),
        ("x,y\n1,\n", "No row has a value"),
        ("x,x,y\n1,2,3\n", "line 1 names the column 'x' twice"),
        ("^x$,y\n1,2\n", "line 1: rename the column"),
        ('x,y\n"two\nlines",a\n\n3\n', "line 5 has 1 cell"),
        ("x,y\n1,a\n1,5,b\n", "line 3 has 3 cell"),
        ("x,y\n1\n1,5,b\n", "line 2 has 1 cell"),
        ("x,y\n1,5,\n1\n", "line 3 has 1 cell"),
        ("x,y\n1,a\n1\n2,b,\n", "line 3 has 1 cell"),
        (table(*range(1, 20), "07", separator=","), "line 21, .* looks like a code"),
        ('x,y\n1,"a\n2,b\n', "line 2 has a misplaced or unclosed quote"),
        ("x,y\n1,a\né,b\n".encode("cp1252"), "line 3, character 1: .* not utf-8 .* --encoding"),
        ("Title\n\n" + table(1, 2, "3 or so"), "line 6, column 'x': '3 or so' is not a number"),
        (table(*["not measured"] * 5, 1.5, 2.5), "line 2, column 'x': 'not measured'"),
        (table("2024-01-01", "2024-02-30"), "line 3, column 'x': '2024-02-30' is not a date"),
        (table("01/01/2024", "01/02/2024"), "line 3, .* --date-format"),
        (table("12", "1,234"), "line 3, .* --decimal"),
        (table("12", "1.234", separator=";"), "line 3, .* --decimal"),
        (table(7, "12 kg", "8 kg", "9.5 kg"), "line 3, column 'x': '12 kg' is more than a number"),
        (table("1,200 sq ft", "900 sq ft", "80 m²"), "line 2, .* more than a number"),
        (table("EUR 3.50", "EUR 4", "EUR 12"), "line 2, .* more than a number"),
        (table("R$ 3,50", "R$ 4", "R$ 12"), "line 2, .* more than a number"),
        (table(*(f"{n} l/100 km" for n in (5, 6, 7))), "line 2, .* more than a number"),
        (table("1.5 ± 0.2", "2.5 ± 0.1", "3.5 ± 1"), "line 2, .* more than a number"),
        (table("1/2", "3/4", "1 1/2"), "line 2, .* more than a number"),
        (table(*(f"<{n}" for n in range(1, 20))), "line 2, .* more than a number"),
        (table("<5", 7, 8), "line 2, .* is not a number"),
        (table(1, 2, "3+", 9), "line 4, .* is not a number"),
        (table(1.5, 2.5, "1.2.3"), "line 4, .* is not a number"),
        (table("12K", "3M", "40K"), "line 2, .* more than a number"),
        (table("$12K", "$3M", "$40K"), "line 2, .* more than a number"),
        (table("300 KB", "2 GB", "5 MB"), "line 2, .* more than a number"),
        (table(*(f"{n}Nm" for n in range(1, 20))), "line 2, .* more than a number"),
        (table("kr 279", "kr 5", "kr 60"), "line 2, .* more than a number"),
        (table("01.31.24", "02.15.24"), "line 2, .* is not a date in a known form"),
        (table("24-01-31", "24-02-15"), "line 2, .* the year first or last"),
        ("a,b\n1,n\n2,y\n3,n\n", "no column 'y'. Its columns are a, b"),
        (table("$5", "$6", "€7"), "line 4, column 'x': '€7' is in another currency"),
        (table(*[0, 1] * 9, "refused", "unsure", "absent"), "line 20, .* is not a number"),
        (table(5, 120, "07", 3400), "line 4, column 'x': '07' looks like a code"),
        (table("9:30", "10:00", "noon"), "line 4, column 'x': 'noon' is not a time"),
        (table("31. Januar 2024", "1. März 2024"), "line 2, .* is not a date in a known form"),
        (table("12", "1.234"), "line 3, .* --decimal"),
        (table(*range(45_000, 45_030)), "line 2, column 'x': '45000' may be a date"),
        ("BirthDate,y\n,a\n30000,b\n", "line 3, column 'BirthDate': '30000' may be a date"),
        ("x,,y\n1,5,a\n2,6,b\n", "column 2 has values, but no name"),
        ("x,y\n1,a\n".encode("utf-16-le"), "line 1 holds zero bytes.* --encoding"),
        (b"PAR1 and no more", "damaged"),
        (b"PK\x03\x04", "cannot be read as a workbook"),
    ],
)
def test_faults_are_named(read, text, message):
    with pytest.raises(ValueError, match=message):
        read(text)


@pytest.mark.parametrize(
    ("content", "dialect", "value"),
    [
        (table("1,234"), Dialect(decimal=","), 1.234),
        (table("1,234"), Dialect(decimal="."), 1234),
        ("x;z;y\n1.234;0,5;a\n", Dialect(), 1234),
        ("x;z;y\n1.234;0.5;a\n", Dialect(), 1.234),
        (table("01/02/2024"), Dialect(date_format="%m/%d/%Y"), datetime(2024, 1, 2)),
        (table("20240102"), Dialect(date_format="%Y%m%d"), datetime(2024, 1, 2)),
        (table("20240102 10:30"), Dialect(date_format="%Y%m%d"), datetime(2024, 1, 2, 10, 30)),
        (table("é").encode("utf-16-le"), Dialect(encoding="utf-16le"), "é"),
        (table("é€").encode("cp1252"), Dialect(encoding="cp1252"), "é€"),
        (table("Жук").encode("cp1251"), Dialect(encoding="cp1251"), "Жук"),
    ],
)
def test_an_option_or_another_column_settles_a_doubt(read, content, dialect, value):
    assert read(content, dialect).features["x"].to_list() == [value]


def test_serial_numbers_are_dates_or_numbers_on_the_users_word(read):
    text = "paid_on,salary,y\n45322.75,45000,a\n"
    as_dates = read(text, Dialect(date_format="serial")).features
    assert as_dates.row(0) == (datetime(2024, 1, 31, 18), 45000)
    assert read(text, numbers=["paid_on"]).features.row(0) == (45322.75, 45000)


def test_text_in_parquet_is_typed_like_any_other(tmp_path):
    path, texts = tmp_path / "table.parquet", ["1.5", "n/a", "2"]
    columns = {"size": texts, "day": ["2024-01-31"] * 3, "kind": texts, "y": ["1", "2", "1"]}
    pl.DataFrame(columns).cast({"kind": pl.Categorical}).write_parquet(path)
    features, target, task = training_examples(path, Dialect(), Roles("y"))
    assert features.row(0) == (1.5, datetime(2024, 1, 31), "1.5")
    assert features["size"].to_list() == [1.5, None, 2]
    assert (target.to_list(), task) == (["1", "2", "1"], "classification")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_blocks_may_end_anywhere(read, monkeypatch, encoding):
    monkeypatch.setattr("torchens.cli.delimited._BLOCK_BYTES", 1)
    assert read(TWINS["crlf"].encode(encoding)).features.to_dict(as_series=False) == FEATURES
    with pytest.raises(ValueError, match="line 5 has 1 cell"):
        read((TWINS["crlf"] + "end").encode(encoding))


@pytest.mark.parametrize(
    ("separator", "top", "last", "value"),
    [
        (",", "0.5", "9007199254740993", 2.0**53),
        (",", "1", "9007199254740993", 2**53 + 1),
        (";", "0,5", "1.234", 1234),
        (";", "1", "2,5", 2.5),
        (";", "1", "NaN", None),
    ],
)
def test_a_late_cell_may_be_unlike_those_above(read, separator, top, last, value):
    assert read(table(*[top] * 20, last, separator=separator)).features["x"][-1] == value


def test_spaces_within_quotes_are_kept(read):
    assert read('x,y\n"say ""a"" , b" ,c\n').features["x"].to_list() == ['say "a" , b']


def test_a_batch_may_end_within_quotes(read, monkeypatch):
    monkeypatch.setattr("torchens.cli.delimited._BATCH_CELLS", 1)
    text = 'x,y\nu,a\n"v\nw,z\nv",b\n\nw,a\n'
    assert read(text).features["x"].to_list() == ["u", "v\nw,z\nv", "w"]
    with pytest.raises(ValueError, match="line 8 has 1 cell"):
        read(text + "end")


SALES = "shop,size,y\n" + "".join(f"s{i},{i},{i + 0.25}\n" for i in range(1, 7))


@pytest.mark.parametrize("last", ["Total,21,22.5", "Gesamt,21,22.51", ",,22.5", "Total:,3.5,22.5"])
def test_a_row_of_totals_is_refused(read, last):
    with pytest.raises(ValueError, match="line 8 looks like a row of totals"):
        read(SALES + last)


@pytest.mark.parametrize(("last", "n_rows"), [("Total,21,", 6), ("Total,7,8", 7), ("s7,21,8", 7)])
def test_other_last_rows_are_not_taken_for_totals(read, last, n_rows):
    assert read(SALES + last).n_rows == n_rows


def test_columns_can_be_dropped_or_taken_as_categories(read):
    features = read("x,id,y\n1,7,a\n2,8,a\n3+,9,b\n", drop=["ID"], categories=["x"]).features
    assert features.to_dict(as_series=False) == {"x": ["1", "2", "3+"]}


def test_rows_without_a_label_are_counted(read, capsys):
    features, target, _ = read("x,y\n1,a\n2,\n3,n/a\n4,None\n")
    assert (features["x"].to_list(), target.to_list()) == ([1, 4], ["a", "None"])
    assert "2 rows without a label" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("labels", "categories", "kept"),
    [
        ("yes NA no NaN NULL unknown", [], "yes no unknown"),
        ("EU NA", [], "EU NA"),
        ("yes NA", ["y"], "yes NA"),
        ("1 None 2", ["y"], "1 None 2"),
    ],
)
def test_a_word_for_a_gap_may_be_a_class(read, labels, categories, kept):
    text = "x,y\n" + "".join(f"0,{label}\n" for label in labels.split())
    assert read(text, categories=categories).target.to_list() == kept.split()


@pytest.mark.parametrize(
    ("labels", "values"),
    [
        (["10", "9"], [10, 9]),
        (["+1", "-1", "1.0"], ["+1", "-1", "+1"]),
        (["TRUE", "FALSE"], ["TRUE", "FALSE"]),
        (["1", "2", "3+"], ["1", "2", "3+"]),
        (["0.5", "1.5"], ["0.5", "1.5"]),
        (["Yes", "No", "yes", "no"], ["Yes", "No", "Yes", "No"]),
    ],
)
def test_labels_keep_their_spelling(read, labels, values):
    text = "x,y\n" + "".join(f"0,{label}\n" for label in labels)
    assert read(text, task="classification").target.to_list() == values


@pytest.mark.parametrize(
    ("values", "task"),
    [
        (["a", "b"], "classification"),
        ([0.0, 1.0, float("nan")], "classification"),
        ([1, 2, 3, 5, 6, 7] * 2, "classification"),
        ([200, 404, 500] * 10, "classification"),
        ([0.5, 1.5] * 10, "regression"),
        ([199_000, 250_000, 310_000, 250_000], "regression"),
        ([*range(18, 90)] * 10, "regression"),
    ],
)
def test_the_task_follows_from_the_target(values, task):
    assert infer_task(pl.Series(values)) == task


@pytest.mark.parametrize(
    ("known", "values"),
    [
        (("007", "7", "x"), ["007", "7", None, None]),
        ((1, 7), [7, 7, 1, None]),
        ((False, True), [None, None, True, None]),
    ],
)
def test_categories_take_the_models_values(tmp_path, known, values):
    path = tmp_path / "table.csv"
    path.write_text(table("007", "7", "TRUE", ""))
    reader = ColumnReader(read_sheet(path, ["x"], Dialect()))
    assert reader.categories("x", known).to_list() == values


def test_many_columns(read):
    text = "".join(f"x{i}," for i in range(1100)) + "y\n" + "".join(f"{i}," for i in range(1100))
    assert read(text + "a\n").features.row(0) == tuple(range(1100))


def test_many_rows(read):
    assert read(table(*range(4500))).features["x"].to_list() == [*range(4500)]
    with pytest.raises(ValueError, match="line 4502, column 'x'"):
        read(table(*range(4500), "ten"))
