"""A workbook's number formats, and the content outside its cells."""

import decimal
import re
import zipfile
from pathlib import Path

import openpyxl
import pytest
from openpyxl.chart import BarChart
from openpyxl.comments import Comment

from agsdk_notebook.redaction import Redactor
from agsdk_notebook.values.files import describe_file, describe_whole_file
from agsdk_notebook.values.number_formats import format_number

ACCOUNTING = '_("$"* #,##0.00_);_("$"* \\(#,##0.00\\);_("$"* "-"??_);_(@_)'


@pytest.mark.parametrize(
    ("number", "code", "expected_text"),
    [
        (2134, "00000", "02134"),
        (21341234, "00000\\-0000", "02134-1234"),
        (1234567, "000-00-0000", "001-23-4567"),
        (6175550100, "(000) 000-0000", "(617) 555-0100"),
        (7, '"A0-"000', "A0-007"),
        (0.05, "0%", "5%"),
        (0.07, "0.00%", "7%"),
        (-0.12345, "0.0%", "-12.345%"),
        (10, "0%", "1000%"),
        (0, "0%", "0%"),
        (5, '0"%"', "5%"),
        (1250.5, "#,##0.00\\ [$€-407]", "1250.5 €"),
        (1250.567, ACCOUNTING, "$1250.567"),
        (-3, ACCOUNTING, "-$3"),
        (0, ACCOUNTING, "$0"),
        (-3, "0;[Red]0", "-3"),
        (-3, '0" CR";0" DR"', "-3 DR"),
        (2.5, 'General" km/h"', "2.5 km/h"),
        (1234.5678, "#,##0.00", "1234.5678"),
        (2500000, '0.0,,"M"', "2500000"),
        (1500, "00.0E+00", "1500"),
        (0.5, "# ?/?", "0.5"),
        (1500, '[<1000]0" g";0" kg"', "1500"),
        (1, '"Yes";;"No"', "1"),
        (1, "@", "1"),
    ],
)
def test_format_adds_its_meaning_and_never_rounds(number, code, expected_text):
    assert format_number(float(number), code) == expected_text


def test_decimal_precision_of_user_does_not_round_numbers():
    with decimal.localcontext(prec=2):
        assert format_number(0.12345, "0%") == "12.345%"


def test_formats_are_applied_to_their_own_cells():
    workbook = openpyxl.Workbook()
    workbook.active.append([2134, 0.05])
    sheet = workbook.create_sheet("R&D")
    for reference, value, code in [("Z2", 2134, "00000"), ("AB2", 0.05, "0%"), ("Z3", 2134, "0"), ("AB3", "n/a", "0%")]:
        sheet[reference] = value
        sheet[reference].number_format = code
    workbook.save("book.xlsx")
    description = describe_file("book.xlsx", Redactor())
    assert description.text.endswith('2134,0.05\n\n[sheet "R&D", 3 rows × 3 columns]\n\n02134,,5%\n2134,,n/a\n')
    assert description.omissions == ()


def test_formats_are_applied_to_cells_without_references():
    workbook = openpyxl.Workbook()
    workbook.active.append([1, 2])
    workbook.active.append([3, 4])
    workbook.active["B2"].number_format = "00"
    workbook.save("template.xlsx")
    with zipfile.ZipFile("template.xlsx") as template, zipfile.ZipFile("book.xlsx", "w") as book:
        for name in template.namelist():
            book.writestr(name, re.sub(rb' r="\w+"', b"", template.read(name)))
    assert describe_file("book.xlsx", Redactor()).text.endswith("1,2\n3,04\n")


def test_comments_and_charts_are_reported_and_do_not_reject_the_file():
    workbook = openpyxl.Workbook()
    workbook.active.append([1, 2])
    for cell in workbook.active[1]:
        cell.comment = Comment("An estimate.", "")
    workbook.active.add_chart(BarChart())
    workbook.save("book.xlsx")
    omissions = describe_whole_file("book.xlsx", Redactor()).omissions
    assert {omission.unit: omission.count for omission in omissions} == {"comment": 2, "chart": 1}


def test_unread_formats_of_ods_file_are_reported():
    namespaces = " ".join(
        f'xmlns:{name}="urn:oasis:names:tc:opendocument:xmlns:{name}:1.0"' for name in ("office", "table")
    )
    with zipfile.ZipFile(Path("book.ods"), "w") as book:
        book.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        book.writestr("META-INF/manifest.xml", "<manifest/>")
        book.writestr(
            "content.xml",
            f'<office:document-content {namespaces}><table:table table:name="Rates"><table:table-row>'
            '<table:table-cell office:value-type="percentage" office:value="0.05"/>'
            "</table:table-row></table:table></office:document-content>",
        )
    description = describe_file("book.ods", Redactor())
    assert description.text.endswith("0.05\n")
    assert [omission.unit for omission in description.omissions] == ["number format"]
