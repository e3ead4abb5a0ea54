"""The text of cell outputs for a model, and its form in a replay key."""

import base64
import json
import sys
import tempfile
from pathlib import Path

import pandas as pd
import pytest

from agsdk_notebook.output_buffer import OutputBuffer
from agsdk_notebook.values.key_normalization import normalize_output
from agsdk_notebook.values.notebook_cells import NotebookCell
from agsdk_notebook.values.render_context import RenderContext

PNG_BASE64 = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
NOTEBOOK_DIRECTORY = Path("/projects/sales")


def render_outputs(*outputs):
    """Return the text of `outputs` and the units of its omissions."""
    context = RenderContext("cell 1", str)
    cell = NotebookCell(1, "id", "code", "", outputs)
    text = cell.render(context, image_placeholder="", sends_images=False, sends_traceback=False).output
    return text, [omission.unit for omission in context.omissions]


def make_display(bundle):
    return {"output_type": "display_data", "data": bundle}


def test_paths_in_displayed_frame_are_sent_as_shown():
    frame = pd.DataFrame({"page": ["/home/men/shoes", "/home/women/shoes"]})
    output = make_display({"text/plain": repr(frame), "text/html": frame.to_html()})
    assert render_outputs(output) == ("| page\n0 | /home/men/shoes\n1 | /home/women/shoes", [])


def test_prints_under_progress_bar_are_all_sent_with_last_state_of_bar():
    buffer = OutputBuffer()
    lines = [f"epoch {epoch}: loss {0.5 if epoch < 85 else 'nan'}" for epoch in range(90)]
    for count, line in enumerate(lines, 1):
        buffer.write(f"{line}\n")
        buffer.write(f"\r{count}/90 [00:01<00:02, 3.5it/s]", "stderr")
    assert render_outputs(*buffer.outputs) == ("\n".join([*lines, "90/90 [00:01<00:02, 3.5it/s]"]), [])


def test_overwritten_states_of_progress_bar_do_not_fill_buffer():
    buffer = OutputBuffer(max_head_characters=100)
    for count in range(5000):
        buffer.write(f"\r{count} rows", "stderr")
    assert (buffer.text, buffer.omitted_character_count) == ("\r4999 rows", 0)


@pytest.mark.parametrize(
    "script", ["(function(spec, embedOpt){ vegaEmbed(div, spec) })(SPEC, {});", "var spec = SPEC; vegaEmbed(spec)"]
)
def test_altair_html_is_sent_as_data_and_labels(script):
    spec = {"config": {"view": {}}, "title": "Visits", "datasets": {"data-1": [{"domain": "a.org", "visits": 41}]}}
    markup = f"<div></div><script>{script.replace('SPEC', json.dumps(spec))}</script>"
    text, units = render_outputs(make_display({"text/plain": "alt.Chart(...)", "text/html": markup}))
    assert text == "[A Vega chart] {'title': 'Visits', 'datasets': {'data-1': [{'domain': 'a.org', 'visits': 41}]}}"
    assert units == []


@pytest.mark.parametrize(
    ("bundle", "unit"),
    [
        ({"application/vnd.jupyter.widget-view+json": {}, "text/plain": "IntSlider()"}, "widget"),
        ({"image/png": PNG_BASE64}, "image"),
        ({"image/gif": "AAAA", "text/plain": "<IPython.core.display.Image object>"}, "output"),
        ({"text/html": "<iframe></iframe>"}, "embedded file"),
        ({"text/html": "<script>draw()</script>"}, "script"),
        ({"image/svg+xml": "<svg><metadata/></svg>"}, "shape"),
        ({"application/vnd.plotly.v1+json": {"data": [{"y": list(range(41))}]}}, "chart value"),
    ],
)
def test_output_without_complete_text_form_is_reported(bundle, unit):
    assert render_outputs(make_display(bundle))[1] == [unit]


@pytest.mark.parametrize(
    "cell",
    [
        {"source": "![a](attachment:a.png)", "attachments": {"a.png": {"image/png": PNG_BASE64}}},
        {"source": f"![a](data:image/png;base64,{PNG_BASE64})"},
    ],
    ids=["attachment", "data URL"],
)
async def test_image_pasted_into_markdown_cell_is_sent(chat, cell):
    Path("other.ipynb").write_text(json.dumps({"nbformat": 4, "cells": [{"cell_type": "markdown", **cell}]}))
    turn = await chat.ask("Look.", attach="other.ipynb")
    assert [media.data for media in turn.messages[0].media] == [base64.b64decode(PNG_BASE64)]
    assert turn.omissions == []


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("Cell In[3], line 1", "Cell In[14], line 1"),
        ("/tmp/ipykernel_1/22.py:1: Warning", "C:\\Temp\\ipykernel_3\\44.py:1: Warning"),
        ("<a at 0x7f0000000010>", "<a at 0x7f0000000020>"),
        ("CPU times: user 1 ms\nWall time: 2 ms\n", "CPU times: user 3 s\nWall time: 4 s\n"),
        ("1 ms ± 2 ns per loop (mean ± std. dev. of 7 runs)", "9 s ± 2 ms per loop (mean ± std. dev. of 7 runs)"),
        ("9/9 [00:01<00:00, 88.5it/s, loss=1]", "9/9 [1:00:03<00:00,  2.00s/it, loss=1]"),
        ("a.py:1: OmissionWarning: Not sent in full\n  await chat.ask(text)\ndone", "done"),
        ("9MB [00:01, 1.2MB/s]", "9MB [00:00, ?B/s]"),
        ("9/9 ━━ 1s 2ms/step - loss: 1", "9/9 ━━ 12s 3s/step - loss: 1"),
    ],
)
def test_key_ignores_what_varies_between_runs(first, second):
    assert normalize_output(first, NOTEBOOK_DIRECTORY) == normalize_output(second, NOTEBOOK_DIRECTORY)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("/home/men/shoes", "/home/women/shoes"),
        ("/projects/sales/2025/a.csv", "/projects/sales/2026/a.csv"),
        ("/projects/sales-old/a.csv", "/projects/sales/-old/a.csv"),
        ("9/9 [00:01<00:00, 88.5it/s, loss=0.1]", "9/9 [00:01<00:00, 88.5it/s, loss=nan]"),
        ("epoch 1 [00:01<00:00, 88.5it/s]", "epoch 2 [00:01<00:00, 88.5it/s]"),
        ("open [09:00, 17:00]", "open [10:00, 17:00]"),
    ],
)
def test_key_distinguishes_different_data(first, second):
    assert normalize_output(first, NOTEBOOK_DIRECTORY) != normalize_output(second, NOTEBOOK_DIRECTORY)


def test_key_is_same_for_users_with_different_directories(monkeypatch):
    keys = set()
    for user, temporary_name in (("ann", "tmpa1b2c3d4"), ("bo", "tmp_z9y8x7w")):
        monkeypatch.setenv("HOME", f"/home/{user}")
        monkeypatch.setattr(sys, "prefix", f"/home/{user}/{user}-env")
        monkeypatch.setattr(tempfile, "tempdir", f"/scratch/{user}")
        text = f"/home/{user}/a /home/{user}/{user}-work/b ~/{user}-env/lib/c.py /scratch/{user}/{temporary_name}/d"
        keys.add(normalize_output(text, Path(f"/home/{user}/{user}-work")))
    assert keys == {"~/a …/b <environment>/lib/c.py <temp>/tmp/d"}
