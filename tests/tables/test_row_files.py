"""Files as rows: `--each` on a directory or a glob, and `-a {{row}}`."""

import base64
import json
from pathlib import Path

import pandas as pd
import pytest
from PIL import Image

from agsdk_notebook import InputError
from agsdk_notebook.messages import MAX_MEDIA_BYTES
from agsdk_notebook.tables.executor import MAX_RUNNING_FILE_BYTES
from tests.support.provider import MockReply


def write_files(**contents_by_name):
    for name, content in contents_by_name.items():
        path = Path("docs", name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())


@pytest.fixture(autouse=True)
def documents(isolated_environment):
    write_files(**{"b.txt": "second text", "a.txt": "first text"})


async def test_directory_row_sends_name_and_content(chat, provider):
    result = await chat.each(Path("docs"), "Summarize {{row}}", concurrency=1)

    assert result.index.tolist() == ["a.txt", "b.txt"]
    expected_text = "Summarize a.txt\n\n`a.txt` (text file, 10 characters):\n```\nfirst text\n```"
    assert provider.requests[0].last_text == expected_text


@pytest.mark.parametrize(
    ("pattern", "expected_index"),
    [
        ("docs", ["a.txt", "b.txt", "c.md"]),
        ("docs/*.md", ["c.md"]),
        ("docs/**", ["a.txt", "b.txt", "c.md", "sub/a.txt"]),
        ("docs/**/a.*", ["a.txt", "sub/a.txt"]),
        ("d*/b.txt", ["docs/b.txt"]),
        ("docs/b.txt", ["b.txt"]),
    ],
)
async def test_pattern_skips_hidden_files_and_outside_links(chat, pattern, expected_index):
    write_files(**{"c.md": "c", "sub/a.txt": "nested", ".env": "hidden", ".git/a.txt": "hidden"})
    Path("outside").mkdir()
    Path("outside/a.txt").write_text("outside")
    Path("docs/link.txt").symlink_to("../outside/a.txt")
    Path("docs/linked").symlink_to("../outside")
    Path("docs/env.txt").symlink_to(".env")

    result = await chat.each(Path(pattern), "Summarize.")

    assert result.index.tolist() == expected_index


@pytest.mark.parametrize("pattern", ["missing", "docs/*.pdf"])
async def test_pattern_without_files_is_rejected(chat, pattern):
    with pytest.raises(InputError, match="matches no file"):
        await chat.each(Path(pattern), "Summarize.")


async def test_pdf_is_attached_to_its_row(chat, provider, protocol):
    write_files(**{"c.pdf": b"%PDF-1.4 content"})
    await chat.each(Path("docs/*.pdf"), "Summarize.")
    assert base64.b64encode(b"%PDF-1.4 content").decode() in json.dumps(provider.requests[0].body)


async def test_text_over_the_limit_of_a_turn_is_sent_whole(chat, provider):
    text = "word " * 50_000 + "end"
    write_files(**{"long.md": text})
    await chat.each(Path("docs/*.md"), "Summarize.")
    assert text in provider.requests[0].last_text


async def test_unsendable_file_fails_only_its_row(chat):
    write_files(**{"binary.dat": bytes(range(256)) * 4, "long.txt": "word " * 9000, "empty.txt": ""})
    with Path("docs/huge.pdf").open("wb") as file:
        file.truncate(MAX_MEDIA_BYTES + 1)
    chat.use(chat.model, context_window=4000)

    result = await chat.each(Path("docs"), "Summarize.")

    assert result.answer.dropna().index.tolist() == ["a.txt", "b.txt"]
    assert "binary.dat is not" in result.error["binary.dat"]
    assert "the limit is 20 MB" in result.error["huge.pdf"]
    assert "is empty" in result.error["empty.txt"]
    assert "context window" in result.error["long.txt"]


async def test_file_name_that_is_not_utf8_is_escaped(chat):
    write_files(**{"caf\udce9.md": "text", "caf\udce9.pdf": b"%PDF", "caf\udce8.txt": ""})
    result = await chat.each(Path("docs/caf*"), "Summarize {{row}}")
    assert result.answer.dropna().index.tolist() == ["caf\\udce9.md", "caf\\udce9.pdf"]


async def test_encoding_other_than_utf8_is_reported(chat):
    write_files(**{"b.txt": "second text".encode("utf-16")})
    turn = await chat.create_table_job("each", [Path("docs")], "Summarize.").start(chat)
    assert any(note.startswith("b.txt was read as") for note in turn.notes)


async def test_only_changed_file_is_sent_after_directory_is_renamed(open_session, provider):
    await open_session().current_chat.each(Path("docs"), "Summarize {{row}}")
    write_files(**{"b.txt": "edited text"})
    Path("docs").rename("archive")
    provider.requests.clear()

    await open_session().current_chat.each(Path("archive"), "Summarize {{row}}")

    (request,) = provider.requests
    assert "edited text" in request.last_text


async def test_file_that_changes_during_job_fails_its_row(chat, provider):
    def edit_second_file(request):
        write_files(**{"b.txt": "edited text"})
        return "done"

    provider.default_reply = edit_second_file
    result = await chat.each(Path("docs"), "Summarize.", concurrency=1)
    assert "changed while the job was running" in result.error["b.txt"]


async def test_estimate_counts_file_content(chat):
    write_files(**{"a.txt": "word " * 42_000})
    assert "about 50," in chat.create_table_job("each", [Path("docs")], "Summarize.").preview()


@pytest.mark.parametrize(
    ("table", "attachment"),
    [
        pytest.param([Path("docs/a.txt")], "{{row}}", id="list of paths"),
        pytest.param(pd.Series(["docs/a.txt"]).rename_axis("id"), "{{row}}", id="series with named index"),
        pytest.param(pd.DataFrame({"path": [Path("docs/a.txt")]}), "{{row.path}}", id="column"),
        pytest.param([{"paths": ["docs/b.txt", "docs/a.txt"]}], "{{row.paths}}", id="several files"),
        pytest.param(pd.DataFrame({"id": ["a"]}), "docs/{{row.id}}.txt", id="placeholder in a path"),
    ],
)
async def test_row_attachment_is_sent(chat, provider, table, attachment):
    await chat.each(table, "Summarize {{row}}", attach=attachment)
    assert "first text" in provider.requests[0].last_text


async def test_image_object_is_attached_by_its_column(chat, provider):
    await chat.each([{"photo": Image.new("RGB", (8, 8))}], "Describe.", attach="{{row.photo}}")
    assert "data:image/png" in json.dumps(provider.requests[0].body)


async def test_missing_attachment_fails_only_its_row(chat):
    result = await chat.each(["docs/a.txt", "docs/c.txt", None], "Summarize.", attach="{{row}}")
    assert result.answer.notna().tolist() == [True, False, False]
    assert "There is no file" in result.error[1]
    assert "names no file" in result.error[2]


async def test_unknown_attachment_column_is_rejected(chat):
    with pytest.raises(InputError, match="Did you mean 'path'"):
        await chat.each(pd.DataFrame({"path": ["docs/a.txt"]}), "Summarize.", attach="{{row.pth}}")


async def test_secret_in_file_is_redacted_and_reported(chat, provider, monkeypatch):
    monkeypatch.setenv("SERVICE_API_KEY", "sk-live-0123456789abcdefghij")
    write_files(**{"b.txt": "key sk-live-0123456789abcdefghij"})

    turn = await chat.create_table_job("each", [Path("docs")], "Summarize.", concurrency=1).start(chat)

    assert "key [secret]" in provider.requests[1].last_text
    assert any("SERVICE_API_KEY" in note for note in turn.notes)


def test_magic_takes_directory_row_attachment_and_type_expression(kernel, provider):
    provider.default_reply = '{"answer": ["text"]}'
    kernel.run("%%agent --each docs/ --schema list[Quote] -o docs\nQuote a word.")
    kernel.run("paths = ['docs/a.txt']")
    kernel.run('%%agent --each paths -a {{row}} --schema \'list[Literal["text", "a b"]]\' -o words\nPick a word.')

    assert kernel.evaluate("docs.answer.to_dict()") == {"a.txt": ["text"], "b.txt": ["text"]}
    assert "first text" in provider.requests[-1].last_text


async def test_running_requests_hold_a_bounded_size_of_files(chat, provider):
    file_bytes = MAX_RUNNING_FILE_BYTES // 2
    job = chat.create_table_job("each", [[str(number) for number in range(12)]], "{{row}}")
    for task in job.tasks:
        task.file_bytes = file_bytes
    unfinished_counts = []

    def count_unfinished_requests(request):
        unfinished_counts.append(len(provider.requests) - sum(task.error is None for task in job.tasks))
        return MockReply("done", delay_seconds=0.01)

    provider.default_reply = count_unfinished_requests
    await job.start(chat)

    assert max(unfinished_counts) * file_bytes <= MAX_RUNNING_FILE_BYTES


async def test_index_of_directory_is_sent_as_relative_path(chat, provider):
    write_files(**{"2024/c.md": "third text"})
    await chat.each(Path("docs/**/*.md"), "Summarize {{row.file}}")
    assert provider.requests[0].last_text.startswith("Summarize 2024/c.md\n")


async def test_row_that_attaches_directory_fails_with_that_cause(chat):
    result = await chat.each(["docs/a.txt", "docs"], "Summarize.", attach="{{row}}")
    assert "docs is a directory" in result.error[1]
