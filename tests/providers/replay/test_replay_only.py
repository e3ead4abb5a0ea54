"""`AGSDK_REPLAY=only`: a cache miss raises an error that names its cause, and no request is sent."""

from pathlib import Path

import pandas as pd
import pytest

from agsdk_notebook import Chat, InputError, NotRecordedError
from tests.support.cells import ask_in_cell
from tests.support.provider import make_tool_call
from tests.support.record_files import RECORD_FILE, REVIEWS, read_record_lines

CHANGES_BY_CAUSE = {
    "the prompt changed": {"prompt": "Other words on {{sales}}"},
    "the value of `sales` changed": {"sales": pd.DataFrame({"a": range(7)})},
    "the result of `tool()` changed": {"tool_result": 2},
    "an earlier turn changed": {"first_prompt": None},
    "the model changed from openai/gpt-4o to openai/gpt-4o --temperature 0.0": {"temperature": 0},
    "the instructions changed": {"system": "Be brief."},
    "--again (again=True) bypasses the cache, so remove it": {"again": True},
}


@pytest.mark.parametrize("source", ["store", "file"])
@pytest.mark.parametrize("cause", CHANGES_BY_CAUSE)
async def test_cache_miss_names_cell_and_cause(open_session, provider, monkeypatch, source, cause):
    async def run_notebook(
        prompt="On {{sales}}", sales=REVIEWS, tool_result=1, first_prompt="Hi", system="", again=False, **settings
    ):
        session = open_session(sales=sales, tool=lambda: tool_result)
        if source == "file":
            session.clear_store()
            session.record(RECORD_FILE)
        chat = session.current_chat
        chat.tools.add("tool")
        if first_prompt:
            await ask_in_cell(chat, "a", first_prompt)
        chat.use(chat.model, **settings)
        chat.system = system
        await ask_in_cell(chat, "b", prompt, again=again)

    provider.enqueue("Hello", make_tool_call("tool"))
    await run_notebook()
    monkeypatch.setenv("AGSDK_REPLAY", "only")
    await run_notebook()

    with pytest.raises(NotRecordedError) as exception_info:
        await run_notebook(**CHANGES_BY_CAUSE[cause])
    message = str(exception_info.value)
    assert f"has no recorded answer: {cause}. AGSDK_REPLAY is `only`" in message
    assert message.startswith("Cell b ")
    assert len(provider.requests) == 3


async def test_mode_from_dotenv_sends_no_request_and_adds_no_record_line(open_session, provider):
    def open_recording_chat(notebook):
        Path(notebook).touch()
        session = open_session(notebook)
        session.record(RECORD_FILE)
        return session.current_chat

    await ask_in_cell(open_recording_chat("work.ipynb"), "a", "Q")
    Path(".env").write_text("AGSDK_REPLAY=only")
    chat = open_recording_chat("copy.ipynb")
    await ask_in_cell(chat, "a", "Q")
    with pytest.raises(NotRecordedError):
        await ask_in_cell(chat, "b", "New")
    assert len(provider.requests) == 1
    assert len(read_record_lines()) == 1


async def test_each_reports_uncached_row_count_and_keeps_cached_rows(chat, provider, monkeypatch):
    await chat.each(REVIEWS[:10], "{{row.text}}")
    monkeypatch.setenv("AGSDK_REPLAY", "only")
    with pytest.raises(NotRecordedError, match="for 2 of 12 rows: the rows are new or changed") as exception_info:
        await chat.each(REVIEWS, "{{row.text}}")
    assert exception_info.value.turn.value.answer.count() == 10
    assert len(provider.requests) == 10


async def test_over_raises_on_cache_miss(chat, provider, monkeypatch):
    monkeypatch.setenv("AGSDK_REPLAY", "only")
    with pytest.raises(NotRecordedError):
        await chat.ask("Q", over=REVIEWS)
    assert provider.requests == []


async def test_trigger_run_raises_on_cache_miss(session, provider, monkeypatch):
    monkeypatch.setenv("AGSDK_REPLAY", "only")
    await session.triggers.every("tick", "1h", "Tick")
    with pytest.raises(NotRecordedError):
        await session.triggers.test("tick")
    assert provider.requests == []


async def test_standalone_chat_on_local_model_raises_on_cache_miss(session, provider, monkeypatch):
    monkeypatch.setenv("AGSDK_REPLAY", "only")
    with pytest.raises(NotRecordedError):
        await Chat("local", workspace=session.workspace).ask("Q")
    assert provider.requests == []


async def test_misspelled_mode_raises_input_error_with_suggestion(chat, provider, monkeypatch):
    monkeypatch.setenv("AGSDK_REPLAY", "onyl")
    with pytest.raises(InputError, match="Did you mean 'only'"):
        await chat.ask("Q")
    assert provider.requests == []
