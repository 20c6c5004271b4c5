"""Formulas that a script wrote into an .xlsx file and that nothing has calculated since.

calamine shows them as empty cells or zeros, and cannot say that they are formulas.
"""

import io
import re
from xml.etree import ElementTree
from zipfile import ZipFile

_BOOK, _PARTS = "xl/workbook.xml", "xl/_rels/workbook.xml.rels"
_FORMULA = re.compile(
    rb'<c r="([A-Z]+)(\d+)"([^>]*)>\s*<f(?:[^>]*/>|[^>]*>[^<]*</f>)\s*(?:<v[^>/]*>([^<]*))?'
)


def uncalculated_cells(content: bytes, sheet_name: str) -> list[tuple[str, int]]:
    """Their column letters and row numbers, from the top. Nothing for .xlsb and .ods."""
    with ZipFile(io.BytesIO(content)) as archive:
        if not {_BOOK, _PARTS} <= set(archive.namelist()):
            return []
        book, parts = (ElementTree.fromstring(archive.read(name)) for name in (_BOOK, _PARTS))
        cells = b"".join(map(archive.read, _files_of(sheet_name, book, parts, archive)))
    formulas = _FORMULA.findall(cells) if re.search(rb"<f[ >]", cells) else []
    # XlsxWriter saves 0 for every result, and asks the next program to calculate them.
    is_pending = book.find("{*}calcPr[@fullCalcOnLoad='1']") is not None
    are_stubs = is_pending and all(result == b"0" for *_, result in formulas)
    return [
        (letters.decode(), int(row))
        for letters, row, attributes, result in formulas
        if are_stubs or not (result or b't="str"' in attributes)  # Text may well be empty.
    ]


def _files_of(
    sheet_name: str, book: ElementTree.Element, parts: ElementTree.Element, archive: ZipFile
) -> set[str]:
    """The one that holds the sheet's cells, if it is where workbooks keep it."""
    sheets = [own for own in book.iterfind("{*}sheets/{*}sheet") if own.get("name") == sheet_name]
    ids = {value for own in sheets for key, value in own.items() if key.endswith("}id")}
    targets = [part.get("Target", "") for part in parts if part.get("Id") in ids]
    return {f"xl/{own.removeprefix('/xl/')}" for own in targets} & set(archive.namelist())
