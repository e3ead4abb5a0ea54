"""Removal of duplicate values, and of duplicate or excess attachments, from requests."""

import json
from pathlib import Path

import pandas as pd
import pytest

from tests.support.tools import plot

DUPLICATE_PLACEHOLDER = "same as when it was last sent"
LARGE_DATAFRAME = pd.DataFrame({"alpha": range(200)})


def get_attachment_megabytes(request):
    """Return the approximate size of the request's attachments before base64 encoding."""
    return round(len(json.dumps(request.body)) * 0.75 / 1e6)


async def test_unchanged_value_is_replaced_with_placeholder_in_request_only(chat, provider):
    other_dataframe = pd.DataFrame({"beta": range(200)})
    for dataframe in (LARGE_DATAFRAME, LARGE_DATAFRAME, LARGE_DATAFRAME, other_dataframe, LARGE_DATAFRAME):
        await chat.ask("Look at {{df}}", variables={"df": dataframe})

    prompts = provider.requests[-1].texts[::2]
    assert [DUPLICATE_PLACEHOLDER in prompt for prompt in prompts] == [False, True, True, False, False]
    assert [prompt.count("alpha") for prompt in prompts] == [2, 0, 0, 0, 2]
    assert provider.requests[-1].texts[:7] == provider.requests[-2].texts
    assert chat.history.content[2] == chat.history.content[0]


async def test_value_is_sent_again_after_compaction_removes_first_copy(chat, provider):
    notes = "the notes " * 100
    chat.use(chat.model, context_window=1500)
    provider.default_reply = "noted"
    for index in range(8):
        await chat.ask("{{notes}} " + f"fact{index} " * 150, variables={"notes": notes})
        assert "".join(provider.requests[-1].texts).count(notes) == 1
    assert "COMPACTION" in set(chat.history.type)


@pytest.mark.parametrize(
    ("large_value", "intermediate_value"),
    [
        pytest.param(LARGE_DATAFRAME, LARGE_DATAFRAME.head(3), id="small dataframe"),
        pytest.param("a" * 400, "b", id="short string"),
        pytest.param(LARGE_DATAFRAME, plot(), id="image"),
    ],
)
async def test_value_is_sent_again_after_variable_held_small_value(chat, provider, large_value, intermediate_value):
    for value in (large_value, intermediate_value, large_value):
        await chat.ask("Look at {{df}}", variables={"df": value})
    assert "same as" not in provider.requests[-1].last_text


@pytest.mark.slow
async def test_duplicate_attachment_is_sent_once_and_oldest_attachments_are_evicted(chat, provider):
    for file_number, expected_megabytes in [(0, 8), (0, 8), (0, 8), (1, 16), (2, 16), (3, 16)]:
        Path(f"{file_number}.pdf").write_bytes(bytes([file_number]) * 8 * 10**6)
        await chat.ask("Read", attach=f"{file_number}.pdf")
        assert get_attachment_megabytes(provider.requests[-1]) == expected_megabytes
        provider.requests.clear()

    turn = await chat.ask("Thanks")
    assert get_attachment_megabytes(provider.requests[-1]) == 16
    assert [omission.source for omission in turn.omissions] == ["1.pdf", "0.pdf"]
    assert "0.pdf is left out" in provider.requests[-1].texts[0]
