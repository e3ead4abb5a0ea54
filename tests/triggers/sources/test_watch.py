"""The `watch` event source: change detection, debouncing, snapshots and `{{files}}`."""

import asyncio
import itertools
import re
import shutil
import time
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import pytest

from agsdk_notebook import InputError
from agsdk_notebook.triggers import inbox
from agsdk_notebook.triggers.sources import watch
from tests.support.provider import MockError
from tests.support.trigger_timing import override_timing
from tests.support.waiting import wait_until_async

#: `{{changes.1}}` is empty unless the event has a second change, which then fails the comparison.
SINGLE_CHANGE_PROMPT = "{{changes.0.kind}} {{changes.0.path}}{{changes.1}}"


#: Keeps a change that takes several file operations in one event.
use_long_debounce = override_timing(debounce_seconds=0.8)


@pytest.fixture(autouse=True)
def input_directory(isolated_environment):
    Path("in").mkdir()


@pytest.fixture
def read_next_prompt(provider):
    """Return a coroutine function that waits for the next request and returns its prompt, with relative paths."""
    indexes = itertools.count()

    async def read_prompt():
        index = next(indexes)
        await wait_until_async(lambda: len(provider.requests) > index)
        return provider.requests[index].last_text.replace(f"{Path.cwd()}/", "")

    return read_prompt


@use_long_debounce
@pytest.mark.slow
@pytest.mark.compatibility
async def test_watched_file_fires_once_per_write_replacement_and_deletion(session, read_next_prompt, monkeypatch):
    path = Path("later/data.csv")
    trigger = await session.triggers.watch("w", path, SINGLE_CHANGE_PROMPT, fresh=True)
    assert "does not exist yet" in trigger.warnings[0]

    # A write that takes longer than the debounce time. The watch's clock advances only with each row.
    path.parent.mkdir()
    clock = SimpleNamespace(seconds=time.monotonic())
    with monkeypatch.context() as patch:
        patch.setattr(watch, "time", SimpleNamespace(monotonic=lambda: clock.seconds))
        for _ in range(24):
            with path.open("a") as file:
                print("row", file=file)
            clock.seconds += 0.05
            await asyncio.sleep(0.05)  # This sets the write rate, and does not wait for the watch.
    assert await read_next_prompt() == "added later/data.csv"

    # Atomic replacements.
    for index in range(2):
        Path("later/temporary").write_text(str(index))
        Path("later/temporary").replace(path)
        assert await read_next_prompt() == "modified later/data.csv"

    # The parent directory is deleted and recreated.
    shutil.rmtree("later")
    assert await read_next_prompt() == "deleted later/data.csv"
    path.parent.mkdir()
    path.write_text("restored")
    assert await read_next_prompt() == "added later/data.csv"


async def test_slow_directory_scan_does_not_count_toward_debounce_time(session, monkeypatch):
    def scan_slowly(path):
        clock.seconds += 60
        return [path]

    trigger = await session.triggers.watch("w", "in", "Go")
    await trigger.stop()
    clock = SimpleNamespace(seconds=0)
    monkeypatch.setattr(watch, "time", SimpleNamespace(monotonic=lambda: clock.seconds))
    monkeypatch.setattr(trigger.source._tree, "iter_files", scan_slowly)
    Path("in/a").write_text("x")
    trigger.source._debounce_changes({str(Path("in/a").resolve())})
    assert trigger.source._debounce_changes(set()) == {}
    clock.seconds += 1
    assert len(trigger.source._debounce_changes(set())) == 1


@use_long_debounce
async def test_watched_directory_ignores_temporary_files_and_own_notebook(session, read_next_prompt):
    Path("old.csv").touch()
    await session.triggers.watch("all", ".", "{{changes}}", fresh=True)
    Path(".ipynb_checkpoints").mkdir()
    for name in (".ipynb_checkpoints/a.csv", "work.ipynb", ".~work.ipynb", "~$b.xlsx", "c.csv.crdownload", "real.csv"):
        Path(name).write_text("x")
    assert await read_next_prompt() == '[{"kind": "added", "path": "real.csv"}]'


@use_long_debounce
@pytest.mark.slow
@pytest.mark.compatibility
async def test_glob_watch_survives_recreated_directory_and_reports_moved_subdirectory(session, read_next_prompt):
    await session.triggers.watch("csv", "in", "{{changes}}", glob="*.csv", fresh=True)
    for content, expected_kind in [("", "added"), ("x", "modified")]:
        shutil.rmtree("in")
        Path("in/deep").mkdir(parents=True)
        Path("in/notes.txt").write_text("x")
        Path("in/deep/A.CSV").write_text(content)
        assert await read_next_prompt() == f'[{{"kind": "{expected_kind}", "path": "in/deep/A.CSV"}}]'
    Path("in/deep").rename("elsewhere")
    assert await read_next_prompt() == '[{"kind": "deleted", "path": "in/deep/A.CSV"}]'


async def test_change_before_redefinition_or_between_sessions_fires_once(open_session, read_next_prompt):
    async def define_watch(session, glob="*.csv,*.tsv"):
        return await session.triggers.watch("w", "in", SINGLE_CHANGE_PROMPT, glob=glob)

    # A redefinition reports the pending change, but not old.tsv, which only the new glob matches.
    Path("in/old.csv").write_text("x")
    Path("in/old.tsv").write_text("x")
    session = open_session()
    await define_watch(session, glob=".csv")
    Path("in/a.csv").write_text("x")
    trigger = await define_watch(session)
    assert await read_next_prompt() == "added in/a.csv"
    await wait_until_async(lambda: trigger.inbox.state.run_count)
    await session.close()

    # Each later session reports only the change since the previous one.
    for change_file, expected_prompt in [
        (Path("in/old.tsv").unlink, "deleted in/old.tsv"),
        (Path("in/b.tsv").touch, "added in/b.tsv"),
    ]:
        change_file()
        session = open_session()
        trigger = await define_watch(session)
        assert await read_next_prompt() == expected_prompt
        await wait_until_async(lambda session=session: set(session.triggers.runs().status) == {"done"})
        await session.close()
    assert trigger.inbox.state.run_count == 3


@pytest.mark.slow
@override_timing(debounce_seconds=600, incomplete_interval_seconds=0.1)
async def test_progress_bar_log_fires_incomplete_events_with_appended_text(session, provider):
    Path("in/log").write_text("<earlier line>\n")
    await session.triggers.watch("w", "in", "{{changes.0.incomplete}} {{files}}", fresh=True, notify="file:out.md")
    steps = itertools.count()
    with Path("in/log").open("ab", buffering=0) as log_file:
        await wait_until_async(lambda: log_file.write(b"\rstep %d" % next(steps)) and len(provider.requests) >= 3)
    prompts = [request.last_text for request in provider.requests[:3]]
    assert all("true" in prompt and "incomplete: still being written" in prompt for prompt in prompts)
    assert ["<earlier line>" in prompt for prompt in prompts] == [True, False, False]
    sent_steps = {int(step) for step in re.findall(r"step (\d+)", "".join(prompts))}
    assert sent_steps == set(range(max(sent_steps) + 1))
    await wait_until_async(
        lambda: Path("out.md").exists() and "still being written: log." in Path("out.md").read_text()
    )


class TestIncompleteEvent:
    @pytest.fixture
    async def trigger(self, session):
        """Return a watch whose first run has sent in/log. A debounce time of 600 s keeps the source from firing."""
        Path("in/log").write_text("<first>\n")
        trigger = await session.triggers.watch("w", "in", "{{files}}", fresh=True)
        await self.run_event(trigger, incomplete=True)
        return trigger

    @pytest.fixture
    def timing_overrides(self):
        return {"debounce_seconds": 600}

    async def run_event(self, trigger, **fields):
        run_count = trigger.inbox.state.run_count
        trigger.inbox.enqueue({"changes": [{"kind": "modified", "path": "in/log", **fields}]})
        await wait_until_async(lambda: trigger.inbox.state.run_count > run_count)

    @pytest.mark.parametrize(
        ("content", "is_incomplete", "expected_lines"),
        [
            pytest.param("<first>\n<second>\n", True, ["<second>"], id="appended"),
            pytest.param("<FIRST>\n<second>\n", True, ["<FIRST>", "<second>"], id="rewritten"),
            pytest.param("<a>\n", True, ["<a>"], id="truncated"),
            pytest.param("<first>\n<second>\n", False, ["<first>", "<second>"], id="complete"),
        ],
    )
    async def test_only_appended_text_of_incomplete_file_is_sent(
        self, trigger, provider, content, is_incomplete, expected_lines
    ):
        Path("in/log").write_text(content)
        await self.run_event(trigger, incomplete=is_incomplete)
        assert re.findall(r"(?m)^<\w+>$", provider.requests[-1].last_text) == expected_lines

    @pytest.mark.parametrize(
        ("path", "line_count", "was_incomplete", "is_resent"),
        [
            pytest.param("in/train.log", 2000, False, False, id="long_log"),
            pytest.param("in/train.log", 2000, True, True, id="end_of_continuous_write"),
            pytest.param("in/train.log", 20, False, True, id="short_log"),
            pytest.param("in/draft.md", 2000, False, True, id="document"),
        ],
    )
    async def test_long_log_is_not_resent_after_a_pause(
        self, trigger, provider, path, line_count, was_incomplete, is_resent
    ):
        Path(path).write_text("<first>\n" * line_count)
        await self.run_event(trigger, path=path, incomplete=was_incomplete)
        Path(path).write_text("<first>\n" * line_count + "<second>\n")
        await self.run_event(trigger, path=path)
        assert "<second>" in provider.requests[-1].last_text
        assert ("<first>" in provider.requests[-1].last_text) == is_resent

    async def test_text_of_failed_run_and_test_run_is_sent_again(self, trigger, provider):
        Path("in/log").write_text("<first>\n<second>\n")
        await trigger.test()
        provider.enqueue(MockError(400))
        await self.run_event(trigger, incomplete=True)
        await self.run_event(trigger, incomplete=True)
        assert "<second>" in provider.requests[-1].last_text
        assert "<first>" not in provider.requests[-1].last_text

    async def test_secret_written_across_two_events_is_redacted(self, trigger, provider):
        trigger.workspace.credentials.register_secret("first-half-second-half", "TOKEN")
        for content in ("<first>\nfirst-half-", "<first>\nfirst-half-second-half\n"):
            Path("in/log").write_text(content)
            await self.run_event(trigger, incomplete=True)
        assert "second-half" not in provider.requests[-1].last_text

    async def test_unreadable_incomplete_file_does_not_pause_trigger(self, trigger, session):
        Path("in/log").write_bytes(bytes(100))
        for _ in range(6):
            await self.run_event(trigger, incomplete=True)
        assert session.triggers.runs().status.tolist() == ["done", *["stopped"] * 6]
        assert trigger.last_error is None


@override_timing(upload_debounce_seconds=600, incomplete_interval_seconds=0.05)
async def test_incomplete_file_fires_as_complete_after_restart(open_session, provider):
    session = open_session()
    trigger = await session.triggers.watch("w", "in", "{{changes}}", fresh=True)
    with Path("in/upload").open("wb") as file:
        sizes = itertools.count(2**20, 2**20)
        await wait_until_async(lambda: file.truncate(next(sizes)) and trigger.inbox.state.run_count)
        await session.close()
        file.truncate(next(sizes) + 1)
    assert re.search('"added".*"incomplete": true', provider.requests[0].last_text)

    await open_session().triggers.watch("w", "in", "{{changes}}", fresh=True)
    await wait_until_async(lambda: '"incomplete"' not in provider.requests[-1].last_text)
    assert '"modified"' in provider.requests[-1].last_text


@pytest.mark.parametrize("has_target_initially", [True, False])
async def test_change_of_linked_file_fires_once(session, read_next_prompt, has_target_initially):
    target = Path("target.csv").absolute()
    if has_target_initially:
        target.write_text("old")
    Path("in/link.csv").symlink_to(target)
    await session.triggers.watch("w", "in", SINGLE_CHANGE_PROMPT)
    Path("in/first").touch()
    assert await read_next_prompt() == "added in/first"  # The initial scan has ended.

    Path("staging").write_text("new content")
    Path("staging").replace(target)
    assert await read_next_prompt() == f"{'modified' if has_target_initially else 'added'} in/link.csv"
    Path("in/last").touch()
    assert await read_next_prompt() == "added in/last"


async def test_change_is_retried_after_store_error(session, read_next_prompt):
    trigger = await session.triggers.watch("w", "in", SINGLE_CHANGE_PROMPT)
    # The integer overflow makes every INSERT fail.
    session.workspace.store.open().execute(
        "CREATE TEMP TRIGGER full BEFORE INSERT ON runs BEGIN SELECT zeroblob(abs(-9223372036854775808)); END"
    )
    Path("in/a").write_text("x")
    await wait_until_async(lambda: "will be retried" in (trigger.last_error or ""))
    with session.workspace.store.transaction() as connection:
        connection.execute("DROP TRIGGER full")
    assert await read_next_prompt() == "added in/a"


async def test_full_inbox_is_reported_and_change_is_retried(session, read_next_prompt, monkeypatch):
    monkeypatch.setattr(inbox, "MAX_PENDING_EVENTS", 0)
    monkeypatch.setattr(inbox, "MAX_PENDING_BYTES", 10**6)
    trigger = await session.triggers.watch("w", "in", SINGLE_CHANGE_PROMPT)
    Path("in/a").write_text("x")
    assert await wait_until_async(lambda: trigger.last_error) == (
        "The inbox is full: its limit is 0 events or 1 MB. Check whether the trigger is paused or blocked. "
        "The file changes are kept and will be retried."
    )
    monkeypatch.setattr(inbox, "MAX_PENDING_EVENTS", 1)
    assert await read_next_prompt() == "added in/a"


async def test_last_queued_event_matches_state_of_recreated_file(session):
    def list_queued_kinds():
        return [event["changes"][0]["kind"] for event in session.triggers.runs().event]

    path = Path("in/export.csv")
    trigger = await session.triggers.watch("w", "in", SINGLE_CHANGE_PROMPT)
    trigger.pause()
    path.touch()
    await wait_until_async(lambda: list_queued_kinds() == ["added"])
    path.unlink()
    await wait_until_async(lambda: list_queued_kinds() == ["added", "deleted"])
    path.touch()
    await wait_until_async(lambda: list_queued_kinds() == ["deleted", "added"])
    assert trigger.inbox.pending_count == 2


async def test_test_run_on_empty_directory_raises(session):
    trigger = await session.triggers.watch("w", "in", "Check {{files}}")
    with pytest.raises(InputError, match="no matching file to test with"):
        await trigger.test()


async def test_test_run_reports_existing_file_as_modified(session, provider):
    Path("in/note.txt").write_text("x")
    trigger = await session.triggers.watch("w", "in", "Check {{files}}")
    await trigger.test()
    assert "note.txt, modified" in provider.requests[-1].last_text


async def test_files_placeholder_describes_each_file_by_type(session, read_next_prompt):
    trigger = await session.triggers.watch("w", "in", "Check {{files}}")
    Path("staging").mkdir()
    pd.DataFrame({"n": range(5000)}).to_csv("staging/big.csv", index=False)
    Path("staging/note.txt").write_bytes(b"\xef\xbb\xbfDear all\r\n")
    Path("staging/data.bin").write_bytes(b"\0\xff")
    Path("staging/empty.csv").touch()
    Path("staging/excel.csv").write_bytes(b"a;b\r\n1;2\r\n")
    Path("staging").rename("in/new")
    prompt = await read_next_prompt()
    assert "5,001 lines in all" in prompt
    assert "Dear all" in prompt
    assert "a;b\n1;2" in prompt
    assert "data.bin is not UTF-8" in prompt
    assert "empty.csv, added (text file, 0 characters)" in prompt
    assert "data.bin: 1 file omitted" in " ".join(trigger.warnings)


async def test_files_placeholder_sends_every_file_of_large_batch(session, provider):
    await session.triggers.watch("w", "in", "Check {{files}}", fresh=True)
    Path("staging").mkdir()
    for index in range(45):
        Path("staging", f"{index}.txt").write_text(f"<content {index}>")
    Path("staging").rename("in/batch")
    await wait_until_async(lambda: sum(request.last_text.count("<content") for request in provider.requests) == 45)
