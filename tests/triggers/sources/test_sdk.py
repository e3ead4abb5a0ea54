"""The SDK's trigger functions as event sources."""

import asyncio
from pathlib import Path

from google.antigravity.triggers import FileChange, helpers, triggers

from tests.support.trigger_events import make_sdk_trigger
from tests.support.waiting import wait_until_async


def get_replies(session):
    return set(session.triggers.runs().reply)


async def test_function_that_returns_is_finished_and_its_prompts_run(session):
    await session.triggers.add("t", make_sdk_trigger("one", "two"))
    await wait_until_async(lambda: {"re: one", "re: two"} <= get_replies(session))
    assert session.triggers.list().state.tolist() == ["finished"]


async def test_function_that_raises_is_failed_and_its_prompt_runs_verbatim(session):
    @triggers.trigger
    async def send_and_raise(context):
        await context.send("before {{the}} error")
        raise KeyError("oops")

    await session.triggers.add("t", send_and_raise)
    await wait_until_async(lambda: "re: before {{the}} error" in get_replies(session))
    listing = session.triggers.list()
    assert listing.state.tolist() == ["failed"]
    assert 'raise KeyError("oops")' in listing.last_error[0]


async def test_removal_waits_for_async_cleanup(session):
    steps = []

    @triggers.trigger
    async def wait_forever(context):
        steps.append("started")
        try:
            await asyncio.Future()
        finally:
            await asyncio.sleep(0.05)
            steps.append("cleaned up")

    await session.triggers.add("t", wait_forever)
    await wait_until_async(lambda: steps)
    assert session.triggers.list().state.tolist() == ["active"]
    await session.triggers.remove("t")
    assert steps == ["started", "cleaned up"]


async def test_every_helper_fires_and_stays_active(session):
    await session.triggers.add("t", helpers.every(0.3, lambda context: context.send("ping")))
    await wait_until_async(lambda: "re: ping" in get_replies(session))
    assert session.triggers.list().state.tolist() == ["active"]


async def test_on_file_change_helper_fires_and_stays_active(session, tmp_path):
    async def send_file_name(context, changes: list[FileChange]):
        await context.send(f"file {Path(changes[0].path).name}")

    (tmp_path / "in").mkdir()
    await session.triggers.add("t", helpers.on_file_change(tmp_path / "in", send_file_name))
    # The helper does not signal when its watcher has started, so each poll touches the file.
    await wait_until_async(lambda: Path("in/a").touch() or "re: file a" in get_replies(session))
    assert session.triggers.list().state.tolist() == ["active"]
