"""The record file on disk: names, parsing, pruning, concurrent writers and git merges."""

import asyncio
import codecs
import contextlib
import json
import shutil
import subprocess
import sys
import threading
from pathlib import Path
from unittest import mock

import pytest

from agsdk_notebook import InputError
from agsdk_notebook.agent.workspace import Workspace
from agsdk_notebook.sessions import Session
from agsdk_notebook.store import record_file
from tests.support.cells import ask_in_cell, enter_cell
from tests.support.provider import MockReply
from tests.support.record_files import (
    CLONED_RECORD_FILE,
    FORMAT_1_FIXTURE,
    RECORD_FILE,
    Label,
    RecordingProject,
    read_record_lines,
    run_sample_notebook,
)
from tests.support.waiting import wait_until_async

LINES_PER_WRITER = 150
WRITER_SCRIPT = f"""
import sys
from pathlib import Path
from agsdk_notebook.store.database import Store
from agsdk_notebook.store.record_file import RecordFile
from agsdk_notebook.store.record_schema import RecordLine

record = RecordFile(Path(sys.argv[1]).absolute(), Store(Path(".agsdk"), str), lambda: Path("work.ipynb"))
print("ready", flush=True)
input()
for index in range({LINES_PER_WRITER}):
    fields = dict(format=1, model="m", made=1, reply=[dict(text="answer")], clues=dict(parts=["part"] * 5))
    record.put_line(RecordLine(notebook=record.notebook_name, key=f"key{{index}}/0", **fields), overwrite=False)
    record.save()
"""


@pytest.fixture
async def project(provider, monkeypatch):
    async with contextlib.aclosing(RecordingProject(provider, monkeypatch)) as project:
        yield project


def run_git(*arguments):
    return subprocess.check_output(["git", "-c", "user.name=test", "-c", "user.email=test@example.com", *arguments])


async def test_gitattributes_sets_union_merge_only_for_exact_file_names(session):
    run_git("init", "-q")
    record_names = ["答案.jsonl", "my [1] *.jsonl"]
    for name in record_names:
        session.record(name)
    output = run_git("check-attr", "-z", "merge", *record_names, "train.jsonl", "my 1 x.jsonl")
    assert output.split(b"\0")[2::3] == [b"union", b"union", b"unspecified", b"unspecified"]


async def test_name_without_jsonl_suffix_is_rejected(session):
    with pytest.raises(InputError, match=r"must end in \.jsonl, got work\.ipynb"):
        session.record("work.ipynb")


async def test_record_off_detaches_record_file(session):
    session.record(RECORD_FILE)
    assert session.record("off") == "No record file is in use."
    assert session.workspace.record_file is None


async def test_format_1_file_replays_and_is_not_rewritten(project):
    shutil.copy(FORMAT_1_FIXTURE, RECORD_FILE)
    results = await run_sample_notebook(project.open_clone())
    assert results["text"] == "first"
    assert results["thoughts"] == "hmm"
    assert results["tool_turn_text"] == '{"score": 3}'
    assert results["schema_value"] == Label(score=4)
    assert CLONED_RECORD_FILE.read_bytes() == FORMAT_1_FIXTURE.read_bytes()


@pytest.mark.parametrize(
    "transform",
    [
        pytest.param(lambda content: codecs.BOM_UTF8 + content.replace(b"\n", b"\r\n"), id="CRLF and BOM"),
        pytest.param(bytes.strip, id="no trailing newline"),
        pytest.param(lambda content: b"\n\n".join(content.split(b"\n")[::-1]), id="reversed with blank lines"),
        pytest.param(lambda content: content * 2, id="duplicate lines"),
    ],
)
async def test_reformatted_file_replays_and_is_not_rewritten(project, transform):
    content = transform(FORMAT_1_FIXTURE.read_bytes())
    RECORD_FILE.write_bytes(content)
    results = await run_sample_notebook(project.open_clone())
    assert results["text"] == "first"
    assert CLONED_RECORD_FILE.read_bytes() == content


@pytest.mark.parametrize(
    ("line", "expected_message"),
    [
        pytest.param(b"<<<<<<< HEAD", "this is a merge conflict marker", id="conflict marker"),
        pytest.param(b'{"format":1,"notebook":"work.ipy', "this is not a recorded answer", id="truncated"),
        pytest.param(b'{"format":1,"notebook":"\xff"}', "this is not a recorded answer", id="invalid UTF-8"),
        pytest.param(b'{"format":2,"more":1}', "it has format 2", id="newer format"),
        pytest.param(b"[1]", "this is not a recorded answer", id="not an object"),
    ],
)
async def test_invalid_line_raises_with_line_number_before_request_or_write(project, provider, line, expected_message):
    session = project.open_session()
    await ask_in_cell(session.current_chat, "a", "Q")
    content = RECORD_FILE.read_bytes() + line + b"\n"
    RECORD_FILE.write_bytes(content)

    with pytest.raises(InputError, match=f"answers.jsonl, line 2: {expected_message}"):
        project.open_session()
    with pytest.raises(InputError, match="line 2"):
        await ask_in_cell(session.current_chat, "b", "After a git pull")
    assert len(provider.requests) == 1
    assert RECORD_FILE.read_bytes() == content


async def test_invalid_reply_raises_with_line_number_on_lookup(project):
    await ask_in_cell(project.open_session().current_chat, "a", "Q")
    RECORD_FILE.write_text("\n" + json.dumps(read_record_lines()[0] | {"reply": [{"text": 5}]}))
    with pytest.raises(InputError, match="line 2: this is not a recorded answer"):
        await ask_in_cell(project.open_session().current_chat, "a", "Q")


async def test_table_job_writes_file_once(project):
    session = project.open_session()
    with mock.patch.object(record_file, "replace_contents", wraps=record_file.replace_contents) as replace_contents:
        await session.current_chat.each(list(range(50)), "{{row}}")
    assert replace_contents.call_count == 1
    assert len(read_record_lines()) == 50


async def test_prune_before_any_answer_is_used_raises_input_error(project):
    await ask_in_cell(project.open_session().current_chat, "a", "Q")
    with pytest.raises(InputError, match="has not used any answer"):
        project.open_session().record(RECORD_FILE, prune=True)


async def test_prune_deletes_only_unused_lines_of_current_notebook(project):
    for notebook, prompts in (("work.ipynb", ["kept", "shared", "old"]), ("other.ipynb", ["shared", "theirs"])):
        for prompt in prompts:
            await ask_in_cell(project.open_session(notebook=notebook).current_chat, prompt, prompt)
    session = project.open_session()
    await ask_in_cell(session.current_chat, "kept", "kept")

    assert session.record(prune=True).endswith("3 lines. Dropped 2 unused lines.")
    remaining = [(line["notebook"], line["cell"]) for line in read_record_lines()]
    assert remaining == [("other.ipynb", "shared"), ("other.ipynb", "theirs"), ("work.ipynb", "kept")]


async def test_prune_deletes_unused_lines_recorded_before_notebook_rename(project):
    for prompt in ("old", "kept"):
        await ask_in_cell(project.open_session().current_chat, "a", prompt)
    Path("work.ipynb").rename("new.ipynb")
    session = project.open_session(notebook="new.ipynb")
    await ask_in_cell(session.current_chat, "a", "kept")
    assert "Dropped 1 unused line" in session.record(prune=True)


def test_prune_keeps_lines_of_cells_that_have_not_run(saved_notebook):
    saved_notebook.run("%load_ext agsdk_notebook\n%agent record answers.jsonl")
    agent_cells = [saved_notebook.add_cell(f"%%agent\nQ{index}") for index in range(3)]
    saved_notebook.run_all()
    saved_notebook.delete_cell(agent_cells[2])
    saved_notebook.save()
    saved_notebook.restart_kernel()
    saved_notebook.run(saved_notebook.cells[0])
    saved_notebook.run(agent_cells[0])
    assert "2 lines. Dropped 1 unused line. Kept 1 line of" in saved_notebook.run("%agent record --prune").text


async def test_alternating_writes_from_two_sessions_keep_every_line(project):
    first_session = project.open_session()
    second_session = project.open_session(notebook="other.ipynb")
    for index, session in enumerate([first_session, second_session, first_session]):
        await ask_in_cell(session.current_chat, str(index), f"Q{index}")
    assert len(read_record_lines()) == 3


@pytest.mark.slow
@pytest.mark.compatibility
def test_concurrent_processes_with_separate_stores_keep_every_line():
    for directory in ("first", "second", "shared"):
        Path(directory).mkdir()
    Path("second/link.jsonl").symlink_to("../shared/answers.jsonl")
    writers = [
        subprocess.Popen(
            [sys.executable, "-c", WRITER_SCRIPT, path], cwd=directory, stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        for directory, path in [("first", "../shared/answers.jsonl"), ("second", "link.jsonl")]
    ]
    for writer in writers:
        writer.stdout.readline()
    for writer in writers:
        writer.stdin.write(b"\n")
        writer.stdin.flush()
    for writer in writers:
        writer.communicate()
    assert len(Path("shared/answers.jsonl").read_text().splitlines()) == 2 * LINES_PER_WRITER
    assert [path.name for path in Path("shared").iterdir()] == ["answers.jsonl"]


async def test_concurrent_answers_from_separate_stores_keep_first_and_report_conflict(provider, tmp_path):
    sessions = [Session(Workspace(tmp_path / name, tmp_path / "work.ipynb")) for name in ("first", "second")]
    for session in sessions:
        session.record(RECORD_FILE)
    resume_streams = threading.Event()
    provider.enqueue(MockReply([resume_streams, "one"]), MockReply([resume_streams, "two"]))
    pending_turns = asyncio.gather(*(ask_in_cell(session.current_chat, "a", "Question") for session in sessions))
    await wait_until_async(lambda: len(provider.requests) == 2)  # Otherwise the later turn could replay the earlier.
    resume_streams.set()
    turns = await pending_turns
    for session in sessions:
        await session.close()

    [line] = read_record_lines()
    [conflicting_turn] = [turn for turn in turns if any("was not overwritten" in note for note in turn.notes)]
    assert {conflicting_turn.text, line["reply"][0]["text"]} == {"one", "two"}


async def test_git_merge_keeps_answers_of_both_branches(project):
    def make_rows(prefix):
        return [f"{prefix} {index}" for index in range(20)]

    async def commit_answers(prefix):
        with enter_cell("same"):
            chat = project.open_session().current_chat
            labels = await chat.each([*make_rows(prefix), "both"], "{{row}}", again=True)
        run_git("add", RECORD_FILE, ".gitattributes")
        run_git("commit", "-qm", prefix)
        return labels.answer.tolist()[:20]

    run_git("init", "-qb", "main")
    await commit_answers("base")
    run_git("checkout", "-qb", "feature")
    feature_answers = await commit_answers("feature")
    run_git("checkout", "-q", "main")
    main_answers = await commit_answers("main")
    run_git("merge", "-q", "--no-edit", "feature")

    rows = [*make_rows("feature"), *make_rows("main"), "both"]
    labels = await project.open_clone().current_chat.each(rows, "{{row}}")
    assert labels.answer.tolist()[:40] == feature_answers + main_answers
