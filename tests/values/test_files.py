"""The file reader, through `attach=` and through a watch's `{{files}}`."""

import datetime
import random
import re
import zipfile
from pathlib import Path

import nbformat
import openpyxl
import pandas as pd
import pytest

from agsdk_notebook import InputError
from agsdk_notebook.redaction import Redactor
from agsdk_notebook.values.files import describe_file, describe_whole_file

FRENCH_TABLE = "nom,ville\nFrançois,Orléans\nHélène,Besançon\n"


@pytest.fixture(params=["attach", "watch"])
def send_file(request, session, provider):
    """Return a coroutine function that sends a file, and returns the request's text and the turn's notes."""

    async def send(file_name):
        if request.param == "attach":
            turn = await session.current_chat.ask("Check", attach=file_name)
        else:
            trigger = await session.triggers.watch("drop", "unused", "Check {{files}}")
            turn = await trigger.test([file_name])
        return provider.requests[-1].last_text, " ".join(turn.notes)

    return send


def save_workbook(file_name, rows_by_sheet):
    workbook = openpyxl.Workbook(write_only=True)
    for name, rows in rows_by_sheet.items():
        sheet = workbook.create_sheet(name)
        for row in rows:
            sheet.append(row)
    workbook.save(file_name)


@pytest.mark.parametrize(
    "text",
    [
        pytest.param("zip,id,region,note\n02134,92001234567890123,NA,None", id="codes"),
        pytest.param("Artikel;Menge;Preis\nLampe;1.250;19,50", id="decimal comma"),
        pytest.param("item,qty,price\nlamp,2,19.5,", id="trailing comma"),
        pytest.param("Sales in May\n\nitem,qty,price\nlamp,2,19.5", id="title rows"),
        pytest.param("sep=;\nitem;qty\nlamp;2", id="separator line"),
        pytest.param("lamp,2\ndesk,1", id="no header"),
        pytest.param("item,qty\n" + "lampe à poser,2\n" * 20 + "de\0sk,1", id="stray NUL"),
        pytest.param("\x1b[31mERROR\x1b[0m\n" * 3 + "end", id="colour codes"),
    ],
)
async def test_text_is_sent_as_written(send_file, text):
    Path("table.csv").write_bytes(text.encode())
    prompt, notes = await send_file("table.csv")
    assert f"\n{text}\n" in prompt
    assert "read as" not in notes


@pytest.mark.parametrize(("codec", "encoding_name"), [("cp1252", "Windows-1252"), ("utf-16", "UTF-16")])
async def test_other_encoding_is_decoded_and_named(send_file, codec, encoding_name):
    Path("table.csv").write_bytes(FRENCH_TABLE.replace("\n", "\r\n").encode(codec))
    prompt, notes = await send_file("table.csv")
    assert FRENCH_TABLE in prompt
    assert f"read as {encoding_name}" in prompt
    assert f"table.csv was read as {encoding_name}" in notes


async def test_workbook_is_sent_with_every_sheet_by_name(send_file):
    orders = [["zip", "qty", "day", "price"], ["02134", 1250, datetime.date(2027, 1, 2), "#N/A"], ["NA", 0.1]]
    save_workbook("book.xlsx", {"Cover": [], "Orders": orders})
    prompt, _ = await send_file("book.xlsx")
    assert '[sheet "Cover", 0 rows × 0 columns]' in prompt
    assert '[sheet "Orders", 3 rows × 4 columns]\nzip,qty,day,price\n02134,1250,2027-01-02,#N/A\nNA,0.1,,' in prompt


async def test_parquet_integers_beside_missing_values_stay_exact(send_file):
    pd.DataFrame({"id": [92001234567890123, None]}, dtype=object).to_parquet("ids.parquet")
    prompt, _ = await send_file("ids.parquet")
    assert "92001234567890123" in prompt


async def test_notebook_is_sent_as_cells(send_file):
    nbformat.write(nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell("total = 1")]), "other.ipynb")
    prompt, _ = await send_file("other.ipynb")
    assert "[cell 1, code]\ntotal = 1" in prompt


async def test_event_with_only_unreadable_files_fails_without_a_request(session, provider):
    Path("data.bin").write_bytes(b"\0\xff")
    trigger = await session.triggers.watch("drop", "unused", "Check {{files}}")
    with pytest.raises(InputError, match=r"no request was sent.*data\.bin.*gone\.csv"):
        await trigger.test(["data.bin", "gone.csv"])
    assert provider.requests == []


def test_text_export_with_workbook_suffix_is_read_as_text():
    Path("export.xls").write_text("item\tqty\nlamp\t2\n")
    assert describe_file("export.xls", Redactor()).text == "item\tqty\nlamp\t2\n"


def test_incomplete_workbook_raises_input_error():
    save_workbook("book.xlsx", {"Orders": [["lamp"]]})
    Path("book.xlsx").write_bytes(Path("book.xlsx").read_bytes()[:500])
    with pytest.raises(InputError, match=r"Cannot read book\.xlsx as a workbook"):
        describe_file("book.xlsx", Redactor())


def test_notebook_with_malformed_output_raises_input_error():
    Path("other.ipynb").write_text('{"nbformat": 4, "cells": [{"cell_type": "code", "source": "1", "outputs": [1]}]}')
    with pytest.raises(InputError, match="has a malformed output"):
        describe_file("other.ipynb", Redactor())


def test_long_sheet_does_not_displace_other_sheets():
    save_workbook("book.xlsx", {"Long": [[index] for index in range(2000)], "Short": [["lamp", 2]], "Last": [["desk"]]})
    description = describe_file("book.xlsx", Redactor(), max_characters=1000)
    assert description.text.endswith('lamp,2\n\n[sheet "Last", 1 row × 1 column]\ndesk\n')
    assert "2,000 lines" in str(description.omissions[0])


def test_profile_of_long_table_quotes_values_as_written():
    Path("table.csv").write_text("zip;qty;region\n" + "02134;1.250;NA\n00501;2.000;\n" * 500)
    text = describe_file("table.csv", Redactor(), max_characters=2000).text
    assert "- 'zip': 0 empty, 2 distinct, from '00501' to '02134'" in text
    assert "- 'region': 500 empty, 1 distinct, most common: 'NA' (500)" in text


def test_long_table_with_irregular_lines_has_no_profile():
    Path("table.csv").write_text("item,qty,price\n" + "lamp,2,19.5,\n" * 400)
    assert "Columns" not in describe_file("table.csv", Redactor(), max_characters=2000).text


@pytest.mark.parametrize("seed", range(20))
def test_every_character_is_sent_or_counted_as_omitted(seed):
    rng = random.Random(seed)
    text = "".join(f"{index:05},{'é' * rng.randrange(30)}\n" for index in range(rng.randrange(1, 200)))
    path = Path(rng.choice(["table.csv", "run.log"]))
    path.write_bytes(text.encode(rng.choice(["utf-8", "utf-16"])))

    description = describe_file(path, Redactor(), max_characters=rng.randrange(200, 3000))

    head, _, tail = re.sub(r"\[….*…\]", "\0", description.text.partition("\nColumns")[0]).partition("\0")
    tail = tail.strip("\n")
    omitted_count = sum(omission.count for omission in description.omissions)
    assert text.startswith(head)
    assert text[len(head) + omitted_count :].strip("\n") == tail


def test_secret_at_the_cut_is_not_sent_in_part():
    secret = "sk-live-0123456789abcdef"
    Path("run.log").write_text("x" * 60 + secret + "y" * 500)
    assert "sk-live" not in describe_file("run.log", Redactor([(secret, "KEY")]), max_characters=100).text


@pytest.mark.parametrize("codec", ["utf-8", "utf-16"])
@pytest.mark.parametrize("extra_byte_count", [0, 1])
def test_offset_reads_from_the_start_of_its_character(codec, extra_byte_count):
    Path("run.log").write_bytes("old\n損失 0.5\n".encode(codec))
    offset = len("old\n".encode(codec)) + extra_byte_count
    assert describe_file("run.log", Redactor(), offset=offset).text == "損失 0.5\n"


def test_text_over_attachment_limit_is_sent_as_excerpt():
    Path("run.log").write_text("first\n" + "epoch\n" * 3_500_000 + "last\n")
    description = describe_file("run.log", Redactor())
    assert (description.text[:6], description.text[-5:]) == ("first\n", "last\n")
    assert "3,500,002 lines" in str(description.omissions[0])


@pytest.mark.slow
def test_secret_in_excerpt_and_profile_of_very_long_table_is_redacted():
    secret = "sk-live-" + "0123456789abcdef" * 8
    Path("keys.csv").write_text("id,key\n" + f"007,{secret}\n" * 220_000)
    text = describe_file("keys.csv", Redactor([(secret, "KEY")])).text
    assert "sk-live" not in text
    assert "- 'key': 0 empty, 1 distinct, most common: '[secret]'" in text


def test_whole_file_over_attachment_limit_raises():
    with Path("run.log").open("wb") as file:
        file.truncate(21 * 10**6)
    with pytest.raises(InputError, match="the limit is 20 MB"):
        describe_whole_file("run.log", Redactor())


def test_whole_parquet_file_has_every_row():
    pd.DataFrame({"code": [f"c{index}" for index in range(2000)]}).to_parquet("codes.parquet")
    assert describe_whole_file("codes.parquet", Redactor()).text.count("\nc") == 2001


def test_whole_notebook_has_all_of_a_long_cell():
    source = "total = 1\n" * 30_000
    nbformat.write(nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source)]), "other.ipynb")
    assert source in describe_whole_file("other.ipynb", Redactor()).text


async def test_formula_without_saved_result_is_reported(send_file):
    save_workbook("book.xlsx", {"Sales": [["qty", "total"], [2, "=A2*2"], [3, "=A3*2"]]})
    prompt, notes = await send_file("book.xlsx")
    assert "book.xlsx: 2 formulas omitted" in prompt
    assert "spreadsheet program" in notes


def test_whole_workbook_with_formula_without_saved_result_is_rejected():
    save_workbook("book.xlsx", {"Sales": [[2, "=A1*2"]]})
    with pytest.raises(InputError, match=r"1 formula omitted .* spreadsheet program"):
        describe_whole_file("book.xlsx", Redactor())


@pytest.mark.parametrize("cell", ['<c r="A1"><f>1+1</f><v>2</v></c>', '<c r="A1" t="str"><f>""</f><v></v></c>'])
def test_formula_with_saved_result_has_no_omission(cell):
    save_workbook("template.xlsx", {"Sales": [[1]]})
    with zipfile.ZipFile("template.xlsx") as template, zipfile.ZipFile("book.xlsx", "w") as book:
        for name in template.namelist():
            book.writestr(name, re.sub('<c r="A1".*?</c>', cell, template.read(name).decode()))
    assert describe_file("book.xlsx", Redactor()).omissions == ()
