"""How omissions reach the model and the user, and that they stay out of replay keys."""

import json
import warnings
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest

from agsdk_notebook import NotRecordedError, OmissionWarning
from agsdk_notebook.agent.tool_executor import ToolExecutor
from agsdk_notebook.text import to_single_line
from agsdk_notebook.turn import Omission
from tests.support.provider import make_tool_call

PROFILE_OMISSION = "df: 1,994 of 2,000 rows omitted (over the size limit, so a statistical profile was sent)."


def ask_about_large_frame(chat):
    return chat.start("Sum {{df}}", variables={"df": pd.DataFrame({"n": range(2000)})})


async def call_tool(chat, provider, function, **arguments):
    provider.enqueue(make_tool_call(function.__name__, **arguments), "Done.")
    chat.tools.add(function)
    return await chat.ask("Go.")


async def test_profiled_frame_is_reported_to_model_and_on_turn(chat, provider):
    turn = await ask_about_large_frame(chat)
    assert PROFILE_OMISSION in provider.requests[0].last_text
    assert [(item.source, item.count, item.unit, item.total) for item in turn.omissions] == [("df", 1994, "row", 2000)]
    assert f"Not sent in full: {PROFILE_OMISSION} To send all of it, use `--over df`." in turn.notes


async def test_turn_without_display_warns_at_line_of_caller(chat):
    with pytest.warns(OmissionWarning, match="1,994 of 2,000 rows") as records:
        await ask_about_large_frame(chat)
    assert [record.filename for record in records if record.category is OmissionWarning] == [__file__]


async def test_displayed_turn_has_omission_in_footer_and_does_not_warn(session, capsys):
    with warnings.catch_warnings(action="error", category=OmissionWarning):
        await session.show_run(ask_about_large_frame(session.current_chat))
    assert PROFILE_OMISSION in capsys.readouterr().err


async def test_unnamed_index_of_table_job_is_reported_in_attrs_and_as_warning(chat):
    with pytest.warns(OmissionWarning, match="the index: 2 labels omitted"):
        result = await chat.each(pd.DataFrame({"n": [1, 2]}, index=["Lima", "Oslo"]), "{{row}}")
    assert [(item["source"], item["count"]) for item in result.attrs["omissions"]] == [("the index", 2)]


async def test_cut_tool_result_is_reported_to_model_and_on_turn(chat, provider):
    def read_log():
        return "x" * 21_000

    turn = await call_tool(chat, provider, read_log)
    assert turn.omissions == [Omission("read_log", 1000, "character", "a tool result is cut to 20,000", 21_000)]
    assert str(turn.omissions[0]) in provider.requests[-1].tool_results[0]


async def test_resumed_chat_keeps_notice_out_of_replay_key(open_session, provider):
    first_session = open_session()
    await ask_about_large_frame(first_session.current_chat)
    await first_session.close()
    second_session = open_session()
    chat = await second_session.resume()
    assert [part.key_text for part in chat.transcript.turns[0].messages[0].parts if PROFILE_OMISSION in part.text] == [
        ""
    ]


async def test_exception_raised_while_handling_another_is_sent_with_it(chat, provider):
    def load():
        try:
            {}["price"]
        except KeyError:
            raise ValueError("no default")  # noqa: B904

    await call_tool(chat, provider, load)
    result = provider.requests[-1].tool_results[0]
    assert "KeyError: 'price'\nWhile handling that exception:\n" in result
    assert result.endswith("ValueError: no default")


async def test_frames_cut_from_deep_traceback_are_reported(chat, provider):
    def recurse(depth: int = 12):
        return recurse(depth - 1) if depth else {}[depth]

    turn = await call_tool(chat, provider, recurse)
    assert [(omission.count, omission.unit) for omission in turn.omissions] == [(5, "stack frame")]


async def test_cut_result_of_trigger_call_is_reported_to_model_and_on_turn(session, provider):
    await session.triggers.every("check", "1h", "Sum {{result}}", call=lambda: pd.DataFrame({"n": range(2000)}))
    turn = await session.triggers.test("check")
    assert [str(omission) for omission in turn.omissions] == [PROFILE_OMISSION.replace("df", "result")]
    assert str(turn.omissions[0]) in provider.requests[0].last_text


def test_single_line_excerpt_keeps_text_after_long_whitespace():
    assert to_single_line("rows:" + " " * 500 + "none", 20) == "rows: none"


def read_missing_file():
    return Path("missing.csv").absolute().read_text()


async def test_traceback_with_notebook_directory_is_sent_whole_and_keyed_without_it(chat, provider, tmp_path):
    turn = await call_tool(chat, provider, read_missing_file)
    assert provider.requests[-1].tool_results[0].endswith(f"'{tmp_path}/missing.csv'")
    assert turn.messages[2].parts[0].key_text.endswith("'…/missing.csv'")


async def test_answer_recorded_under_unnormalized_key_of_release_replays(open_session, provider, monkeypatch):
    describe_error = ToolExecutor._describe_error
    with monkeypatch.context() as patch:  # The release hashed a tool's traceback with its paths.
        patch.setattr(
            ToolExecutor,
            "_describe_error",
            lambda *arguments: replace(describe_error(*arguments), key_text=None, legacy_text=None),
        )
        await call_tool(open_session().current_chat, provider, read_missing_file)
    await call_tool(open_session().current_chat, provider, read_missing_file)
    assert len(provider.requests) == 2


async def test_attached_notebook_replays_after_its_timings_change(open_session, provider):
    for seconds in (1, 25):
        output = {"output_type": "stream", "name": "stdout", "text": f"done\nWall time: {seconds} s\n"}
        cell = {"cell_type": "code", "source": "%time fit()", "outputs": [output]}
        Path("other.ipynb").write_text(json.dumps({"nbformat": 4, "cells": [cell]}))
        await open_session().current_chat.ask("Look.", attach="other.ipynb")
    assert ["done\nWall time: 1 s" in request.last_text for request in provider.requests] == [True]


async def test_replay_miss_names_call_whose_result_changed(open_session, provider, monkeypatch):
    group_orders = ["a, b", "b, a"]

    def count_groups(column: str):
        return group_orders.pop()

    await call_tool(open_session().current_chat, provider, count_groups, column="region")
    monkeypatch.setenv("AGSDK_REPLAY", "only")
    with pytest.raises(NotRecordedError, match=r"the result of `count_groups\(column='region'\)` changed"):
        await call_tool(open_session().current_chat, provider, count_groups, column="region")
