"""Conversion of a workbook's sheets to CSV text. The text is hashed into replay keys, so do not reword it."""

import csv
import io
import re
import zipfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import PurePosixPath
from xml.etree import ElementTree

import python_calamine

from agsdk_notebook.text import pluralize
from agsdk_notebook.values.number_formats import changes_numbers, format_number
from agsdk_notebook.values.render_context import RenderContext

#: Matches a cell with a formula and no value. With the type "str", an empty value is the formula's result.
_UNEVALUATED_FORMULA_PATTERN = re.compile(rb'<c (?![^>]*t="str")[^>]*><f[^>]*>(?:[^<]*</f>)?(?:<v ?/>|<v></v>)?</c>')
#: By id, the built-in formats that change a number. The other built-in ones round it, or depend on the reader's locale.
_BUILTIN_FORMAT_CODES = {"9": "0%", "10": "0.00%"}
#: By unit, a pattern for the names of the archive members that hold content outside the cells.
_MEMBER_PATTERNS = {"chart": r"xl/charts/chart\w*\.xml", "picture": r"xl/media/.+"}
_CELLS_ONLY_REASON = "only a workbook's cells are sent"


def iter_sheets(data: bytes, context: RenderContext) -> Iterator[tuple[str, str]]:
    """Yield a heading and the CSV text of each sheet, and record what they lack in `context`.

    Raise `CalamineError` if `data` is not a readable workbook.
    """
    with python_calamine.CalamineWorkbook.from_filelike(io.BytesIO(data)) as workbook:
        archive = _open_xlsx(data)
        _add_omissions(archive, context)
        for metadata in workbook.sheets_metadata:
            sheet = workbook.get_sheet_by_name(metadata.name, load_merged_cells=False)
            codes_by_row = _read_format_codes(archive, metadata.name) if archive else {}
            # `iter_rows` starts at the sheet's first row, but at the first column that has a value.
            first_column = sheet.start[1] if sheet.start else 0
            buffer = io.StringIO()
            writer = csv.writer(buffer, lineterminator="\n")
            row_count = 0
            for row in sheet.iter_rows(preserve_errors=True):
                codes = codes_by_row.get(row_count, {})
                cells = (_format_cell(value, codes.get(column, "")) for column, value in enumerate(row, first_column))
                writer.writerow(cells if row.count("") < len(row) else ())
                row_count += 1
            label = "sheet" if metadata.visible == python_calamine.SheetVisibleEnum.Visible else "hidden sheet"
            size = f"{pluralize(row_count, 'row')} × {pluralize(sheet.width, 'column')}"
            yield f'[{label} "{metadata.name}", {size}]\n', buffer.getvalue()


def _open_xlsx(data: bytes) -> zipfile.ZipFile | None:
    """Return the archive of an .xlsx or .xlsm file, or None for another workbook format."""
    archive = zipfile.ZipFile(io.BytesIO(data)) if data.startswith(b"PK") else None
    return archive if archive and "xl/workbook.xml" in archive.namelist() else None


def _add_omissions(archive: zipfile.ZipFile | None, context: RenderContext) -> None:
    """Record the content that calamine does not read, including formulas with no saved result."""
    if archive is None:
        reason = (
            "only stored values are read from this file type, so 5% is 0.05, "
            "and any comment, chart or formula with no saved result is absent"
        )
        context.add_omission(None, "number format", reason, remedy="Save the file as .xlsx.", is_minor=True)
        return
    for name in archive.namelist():
        if name.startswith("xl/worksheets/") and b"</f>" in (sheet_xml := archive.read(name)):
            formula_count = len(_UNEVALUATED_FORMULA_PATTERN.findall(sheet_xml))
            remedy = "Open the file in a spreadsheet program, and save it."
            context.add_omission(formula_count, "formula", "no saved result, so the cell is empty", remedy=remedy)
        if re.fullmatch(r"xl/comments.*\.xml", name):
            context.add_omission(archive.read(name).count(b"<comment "), "comment", _CELLS_ONLY_REASON, is_minor=True)
        for unit, pattern in _MEMBER_PATTERNS.items():
            if re.fullmatch(pattern, name):
                context.add_omission(1, unit, _CELLS_ONLY_REASON, is_minor=True)


def _read_format_codes(archive: zipfile.ZipFile, sheet_name: str) -> dict[int, dict[int, str]]:
    """Return the format codes that change a number, by the row and column index of their cells."""
    codes_by_style = _read_style_codes(archive)
    codes_by_row: dict[int, dict[int, str]] = defaultdict(dict)
    if not codes_by_style:
        return codes_by_row
    row_number = 0
    for _, row in ElementTree.iterparse(archive.open(_find_sheet_path(archive, sheet_name))):
        if not row.tag.endswith("}row"):
            continue
        # A row or a cell with no "r" attribute follows the previous one.
        row_number = int(row.get("r", row_number + 1))
        column_number = 0
        for cell in row:
            column_number = _parse_column_number(cell.get("r", "")) or column_number + 1
            if code := codes_by_style.get(int(cell.get("s", 0))):
                codes_by_row[row_number - 1][column_number - 1] = code
        row.clear()
    return codes_by_row


def _read_style_codes(archive: zipfile.ZipFile) -> dict[int, str]:
    """Return the format codes that change a number, by style index."""
    if "xl/styles.xml" not in archive.namelist():
        return {}
    styles = ElementTree.fromstring(archive.read("xl/styles.xml"))
    codes_by_id = _BUILTIN_FORMAT_CODES | {
        element.attrib["numFmtId"]: element.attrib["formatCode"] for element in styles.iterfind("{*}numFmts/*")
    }
    codes = (codes_by_id.get(element.get("numFmtId", ""), "") for element in styles.iterfind("{*}cellXfs/*"))
    return {index: code for index, code in enumerate(codes) if changes_numbers(code)}


def _find_sheet_path(archive: zipfile.ZipFile, sheet_name: str) -> str:
    sheets = ElementTree.fromstring(archive.read("xl/workbook.xml")).iterfind("{*}sheets/*")
    sheet = next(sheet for sheet in sheets if sheet.get("name") == sheet_name)
    relationship_id = next(value for name, value in sheet.items() if name.endswith("}id"))
    relationships = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
    target = next(item.attrib["Target"] for item in relationships if item.get("Id") == relationship_id)
    return str(PurePosixPath("xl", target)).removeprefix("/")


def _parse_column_number(reference: str) -> int:
    """Return 28 for the cell reference "AB7", and 0 for ""."""
    number = 0
    for letter in reference.rstrip("0123456789"):
        number = number * 26 + ord(letter) - ord("A") + 1
    return number


def _format_cell(value: object, format_code: str) -> str:
    if isinstance(value, python_calamine.CellError):
        return value.value
    return format_number(value, format_code) if isinstance(value, float) else str(value)
