"""The `cell` event source."""

import re
from pathlib import Path

import pytest

from agsdk_notebook import InputError
from agsdk_notebook.tracebacks import format_traceback
from tests.support.provider import MockError, MockReply
from tests.support.waiting import wait_until, wait_until_async


def test_cell_triggers_fire_only_for_slow_or_failed_user_cells(kernel, provider):
    # Neither a fast cell nor a slow %%agent cell fires.
    kernel.run('%trigger cell slow "Too early" --longer-than 1h')
    kernel.run('%trigger cell failure "Failed: {{cell.error}}" --failed')
    kernel.run("x = 1")
    kernel.run('%trigger cell slow "{{cell.code}}|{{cell.output}}|{{cell.error}}" --longer-than 0.2 --notify file:a.md')
    provider.enqueue(MockReply(list("slow"), deltas_per_second=10))
    kernel.run("%%agent\nQuestion")

    # A slow cell that raises fires both triggers, with its redacted code, its output and its error.
    loop_code = "api_key = 'abcdef123456789'\nfor epoch in range(3000): print('epoch', epoch)"
    kernel.try_run(f"{loop_code}\nimport time\ntime.sleep(0.2)\n1 / 0")
    wait_until(lambda: len(provider.requests) == 3 and Path("a.md").exists())
    failure_prompt, slow_prompt = sorted(request.last_text for request in provider.requests[1:])
    assert "ZeroDivisionError" in failure_prompt
    assert re.search(r"(?s)'\[secret]'.*\|epoch 0.*epoch 2999\|.*ZeroDivisionError", slow_prompt)

    # SystemExit is a failure only with a nonzero exit code.
    for exit_code in (0, 3):
        kernel.try_run(f"raise SystemExit({exit_code})")
    kernel.run("runs = %trigger runs failure")
    assert kernel.evaluate("len(runs)") == 2


@pytest.fixture
async def cell_trigger(session, receiver):
    session.workspace.on_cell_end = []
    return await session.triggers.cell("slow", "Explain {{cell.error}}", notify="TEAM")


@pytest.mark.parametrize("reply", ["All is well.", MockError(400)], ids=["reply", "failed-run"])
async def test_notification_of_crash_has_duration_and_exception(cell_trigger, session, provider, receiver, reply):
    with pytest.raises(ValueError, match="loss") as error_info:
        raise ValueError("loss is NaN\nat epoch 3")
    provider.enqueue(reply)
    session.workspace.on_cell_end[0]({"error": format_traceback(error_info.value), "seconds": 5400}, True, [], [])
    await wait_until_async(lambda: receiver.notifications)
    expected_text = "The cell raised an exception after 90 minutes:\n\nValueError: loss is NaN\nat epoch 3"
    assert expected_text in receiver.notifications[0]["message"]


async def test_notification_of_finished_cell_has_duration(cell_trigger, provider, receiver):
    provider.enqueue("All is well.")
    await cell_trigger.test({"seconds": 75})
    assert receiver.notifications[0]["message"] == "The cell finished after 75 seconds.\n\nAll is well."


async def test_test_data_with_invalid_duration_is_rejected(cell_trigger):
    with pytest.raises(InputError, match="seconds must be a number, got 'long'"):
        await cell_trigger.test({"seconds": "long"})
