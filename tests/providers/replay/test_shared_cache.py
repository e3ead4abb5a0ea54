"""Replay from a record file, in the author's directory and in a clone with no store, API key or base URL."""

import contextlib
import json
import shutil
from pathlib import Path

import pytest

from agsdk_notebook import ModelError, NotRecordedError
from tests.support.cells import ask_in_cell
from tests.support.provider import MockError, MockReply, make_tool_call
from tests.support.record_files import (
    RECORD_FILE,
    REVIEWS,
    RecordingProject,
    price,
    read_record_lines,
    run_sample_notebook,
)


@pytest.fixture
async def project(provider, monkeypatch):
    async with contextlib.aclosing(RecordingProject(provider, monkeypatch)) as project:
        yield project


async def test_clone_replays_same_answers_from_file_without_prompts_or_urls(project, provider, protocol):
    provider.enqueue(MockReply("first", thoughts="hmm"), make_tool_call("price", item="lamp"))
    expected = await run_sample_notebook(project.open_session())
    content = RECORD_FILE.read_bytes()
    request_count = len(provider.requests)

    assert await run_sample_notebook(project.open_session()) == expected
    assert await run_sample_notebook(project.open_clone()) == expected
    assert await run_sample_notebook(project.open_clone(notebook="renamed.ipynb")) == expected
    assert len(provider.requests) == request_count
    assert RECORD_FILE.read_bytes() == content
    for private_text in (b"private", b"127.0.0.1", b"sales"):
        assert private_text not in content.lower()


async def test_answers_cached_before_recording_are_added_without_requests(project, open_session, provider):
    earlier_session = open_session(sales=[1, 2], price=price)
    expected = await run_sample_notebook(earlier_session)
    request_count = len(provider.requests)
    assert "put this line above the first question" in earlier_session.record(RECORD_FILE)

    await run_sample_notebook(project.open_session())
    assert await run_sample_notebook(project.open_clone()) == expected
    assert len(provider.requests) == request_count


async def test_record_file_overrides_store_until_again_replaces_its_line(project):
    await ask_in_cell(project.open_session().current_chat, "a", "Q")
    RECORD_FILE.write_text(json.dumps(read_record_lines()[0] | {"reply": [{"text": "theirs"}]}))
    assert (await ask_in_cell(project.open_session().current_chat, "a", "Q")).text == "theirs"

    turn = await ask_in_cell(project.open_session().current_chat, "a", "Q", again=True)
    assert [line["reply"] for line in read_record_lines()] == [[{"text": turn.text}]]


async def test_reasoning_signature_is_replayed_from_store_and_omitted_from_file(project, provider, monkeypatch):
    monkeypatch.setenv("AGSDK_MODEL", "anthropic/claude-sonnet-5")
    provider.enqueue(MockReply("first", thoughts="hmm"))
    await ask_in_cell(project.open_session().current_chat, "a", "Q")
    chat = project.open_session().current_chat
    await ask_in_cell(chat, "a", "Q")
    await ask_in_cell(chat, "b", "And?")
    assert "signature" in json.dumps(provider.requests[-1].body)
    assert "signature" not in RECORD_FILE.read_text()


async def test_secret_in_reply_is_redacted_in_file(project, provider, monkeypatch):
    monkeypatch.setenv("SHOP_TOKEN", "tok-0123456789abcdef")
    provider.enqueue(MockReply("ok", thoughts="It is tok-0123456789abcdef"))
    await ask_in_cell(project.open_session().current_chat, "a", "Q")
    assert [line["reply"] for line in read_record_lines()] == [[{"thoughts": "It is [secret]"}, {"text": "ok"}]]


async def test_failed_turn_and_trigger_run_are_not_recorded(project, provider):
    provider.enqueue("ok", make_tool_call("price", item="a"), MockError(401))
    session = project.open_session()
    session.current_chat.tools.add("price")
    await ask_in_cell(session.current_chat, "a", "Q")
    with pytest.raises(ModelError):
        await ask_in_cell(session.current_chat, "b", "Fails after a tool call")
    await session.triggers.every("tick", "1h", "Tick")
    await session.triggers.test("tick")
    assert [line["reply"] for line in read_record_lines()] == [[{"text": "ok"}]]


async def test_model_named_in_file_gets_no_request_until_user_selects_it(project, provider, monkeypatch):
    await ask_in_cell(project.open_session().current_chat, "a", "Q")
    monkeypatch.delenv("AGSDK_MODEL")
    chat = project.open_session().current_chat
    with pytest.raises(NotRecordedError, match=r"choose a model.*are from openai/gpt-4o"):
        await ask_in_cell(chat, "b", "New")
    assert len(provider.requests) == 1

    chat.use("openai/gpt-4o")
    await ask_in_cell(chat, "b", "New")
    assert len(provider.requests) == 2


async def test_per_turn_model_does_not_become_default_model_of_clone(project):
    async def run_notebook(chat):
        default_turn = await ask_in_cell(chat, "a", "Q")
        override_turn = await ask_in_cell(chat, "b", "Q2", model="azure/gpt-6-luna")
        return [default_turn.text, override_turn.text]

    expected = await run_notebook(project.open_session().current_chat)
    chat = project.open_clone().current_chat
    assert await run_notebook(chat) == expected
    with pytest.raises(NotRecordedError, match="the model changed from azure/gpt-6-luna to openai/gpt-4o"):
        await ask_in_cell(chat, "b", "Q2")


async def test_recording_with_second_model_does_not_change_default_answers(project, monkeypatch):
    async def run_prompts(session, prompts):
        return [await ask_in_cell(session.current_chat, prompt, prompt) for prompt in prompts]

    expected = [turn.text for turn in await run_prompts(project.open_session(), ["Q1", "Q2"])]
    # Backdate the lines, so that those of the second model are newer.
    RECORD_FILE.write_text("".join(json.dumps(line | {"made": 10**9}) + "\n" for line in read_record_lines()))
    monkeypatch.setenv("AGSDK_MODEL", "gemini/gemini-3.8-flash")
    for prompts in (["Q1"], ["Q1", "Q2"]):
        turns = await run_prompts(project.open_session(), prompts)
        assert "still replays the answers of openai/gpt-4o" in turns[-1].notes[-1]

    assert [turn.text for turn in await run_prompts(project.open_clone(), ["Q1", "Q2"])] == expected


async def test_replayed_builtin_tool_call_reads_from_clone_directory(project, provider, tmp_path):
    provider.enqueue(make_tool_call("view_file", AbsolutePath=str(tmp_path / "in.txt")), "Read.")
    for open_session in (project.open_session, project.open_clone):
        session = open_session()
        input_path = session.workspace.directory / "in.txt"
        input_path.write_text("the content")
        session.current_chat.tools.add("view_file")
        turn = await ask_in_cell(session.current_chat, "a", "Read it")
        input_path.unlink()
        assert turn.text == "Read."
        assert "the content" in turn.tool_calls[0].result
    assert str(tmp_path) not in RECORD_FILE.read_text()


async def test_cache_miss_without_api_key_names_changed_value_and_missing_key(project):
    await run_sample_notebook(project.open_session())
    session = project.open_clone(sales=[1, 2, 3])
    session.current_chat.use("openai/gpt-4o")
    with pytest.raises(NotRecordedError, match=r"the value of `sales` changed\. openai/gpt-4o needs a key"):
        await run_sample_notebook(session)


async def test_failed_row_is_retried_by_author_and_replays_as_error_in_clone(project, provider):
    provider.default_reply = lambda request: MockError(400, "private") if request.last_text.endswith(" 3") else "ok"
    for _ in range(2):
        await project.open_session().current_chat.each(REVIEWS, "{{row.text}}")
    assert len(provider.requests) == 13
    assert len(read_record_lines()) == 12
    assert "private" not in RECORD_FILE.read_text()

    labels = await project.open_clone().current_chat.each(REVIEWS, "{{row.text}}")
    assert labels.error.dropna().to_dict() == {3: "This row failed when it was recorded."}


async def test_compaction_and_chunks_that_depend_on_server_window_replay_in_clone(project, provider, monkeypatch):
    async def run_notebook(chat):
        chat.use("ollama/qwen3")
        turns = [await ask_in_cell(chat, str(index), f"Q{index} " + "word " * 1200) for index in range(6)]
        assert "COMPACTION" in set(chat.history.type)
        turns.append(await ask_in_cell(chat, "z", "Themes?", over=["row " * 100 + str(index) for index in range(40)]))
        return [turn.text for turn in turns]

    provider.ollama_context_length = 7000
    expected = await run_notebook(project.open_session().current_chat)
    chat = project.open_clone().current_chat
    monkeypatch.setenv("OLLAMA_HOST", "http://127.0.0.1:9")
    assert await run_notebook(chat) == expected


async def test_answer_that_cannot_be_written_is_written_with_next_turn(project):
    path = "output" / RECORD_FILE
    session = project.open_session()
    Path("output").mkdir()
    session.record(path)
    shutil.rmtree("output")
    turn = await ask_in_cell(session.current_chat, "a", "Q")
    assert "could not be written to the record file" in turn.notes[-1]

    Path("output").mkdir()
    await ask_in_cell(session.current_chat, "b", "Q2")
    assert len(read_record_lines(path)) == 2
