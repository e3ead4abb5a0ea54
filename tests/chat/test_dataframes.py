"""The history and usage DataFrames of a chat."""

import pickle
import re

import pandas as pd
import pytest

import agsdk_notebook
from tests.support.provider import MockReply


async def test_history_has_one_row_per_message_regardless_of_deltas(chat, provider):
    provider.enqueue(MockReply(list("many deltas")))
    await chat.ask("Hi")
    assert (
        " ".join(chat.history)
        == "turn step time origin source type status content thinking tool arguments result error compacted"
    )
    assert chat.history[["origin", "source", "type", "status", "content"]].values.tolist() == [
        ["cell", "USER", "TEXT_RESPONSE", "DONE", "Hi"],
        ["cell", "MODEL", "TEXT_RESPONSE", "DONE", "many deltas"],
    ]


async def test_usage_row_has_cost_aware_timestamp_and_na_for_unreported_count(chat):
    await chat.ask("Hi")
    row = chat.usage.iloc[0]
    assert row.cost_usd == pytest.approx(100 * 2.5e-6 + 20 * 10e-6)
    assert row.cached_tokens is pd.NA
    assert row.time.tzinfo is not None


@pytest.mark.parametrize("frame_name", ["history", "usage"])
async def test_empty_and_populated_frames_have_the_same_dtypes(chat, frame_name):
    empty_dtypes = getattr(chat, frame_name).dtypes.astype(str)
    await chat.ask("Hi")
    assert getattr(chat, frame_name).dtypes.astype(str).equals(empty_dtypes)


async def test_usage_totals_equal_the_sdk_conversation_totals(chat, provider, protocol):
    provider.enqueue(MockReply("Hello", thoughts="Hmm."))
    await chat.ask("Hi")
    await chat.ask("More")
    totals = chat.usage_frame(total=True).iloc[0]
    sdk_totals = chat.conversation.total_usage
    assert totals.total_tokens == sdk_totals.total_token_count == 245
    assert totals.prompt_tokens == sdk_totals.prompt_token_count == 200
    assert totals.output_tokens == sdk_totals.candidates_token_count == 40
    assert totals.thought_tokens == sdk_totals.thoughts_token_count == 5


async def test_frame_functions_accept_the_conversation_of_a_chat(chat):
    await (await chat.conversation.chat("Hi")).text()
    assert agsdk_notebook.history_frame(chat.conversation).equals(chat.history)
    assert agsdk_notebook.usage_frame(chat.conversation).equals(chat.usage)


async def test_displayed_usage_has_cost_before_token_details_and_only_names_empty_columns(chat):
    await chat.ask("Hi")
    frame = chat.usage

    html = frame._repr_html_()

    headers = re.findall(r"<th[^>]*>([a-z_]+)</th>", html)
    assert headers[:7] == ["turn", "time", "origin", "model", "status", "total_tokens", "cost_usd"]
    assert "cached_tokens" not in headers
    assert "Empty columns: cached_tokens" in html
    assert pickle.loads(pickle.dumps(frame)).equals(frame)
    assert "<th>cached_tokens</th>" in frame.head()._repr_html_()
