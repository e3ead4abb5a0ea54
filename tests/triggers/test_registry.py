"""Defining, replacing, listing and removing triggers, and which notebook owns them."""

from pathlib import Path

import pandas as pd
import pytest

from agsdk_notebook import InputError, TriggerError
from agsdk_notebook.triggers.sources.cell import CellSource
from tests.support.provider import MockError
from tests.support.trigger_events import fire_and_wait
from tests.support.waiting import wait_until_async


async def test_list_and_runs_return_documented_columns(session):
    await fire_and_wait(await session.triggers.every("tick", "1h", "Go"))
    assert " ".join(session.triggers.list()) == "name type details state next_fire runs pending last_error"
    assert (
        " ".join(session.triggers.runs()) == "id trigger fired status attempts prompt reply total_tokens seconds error"
        " value alert delivered notes event"
    )
    run = session.triggers.runs("tick").iloc[0]
    assert run.status == "done"
    assert run.attempts == 1
    assert run.total_tokens == 120


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        pytest.param("tick", {"model": "nonsense"}, "nonsense", id="model"),
        pytest.param("tick", {"allow": ["nothing"]}, "nothing", id="tool"),
        pytest.param("tick", {"budget": 0}, "must be a positive number", id="budget"),
        pytest.param("tick", {"while_busy": True, "allow": ["view_file"]}, "cannot be combined", id="while_busy"),
        pytest.param("a b", {}, "A trigger name must be .* got 'a b'", id="name"),
    ],
)
async def test_invalid_definition_raises_and_keeps_existing_trigger_active(session, provider, name, options, message):
    existing_trigger = await session.triggers.every("tick", "1h", "tick")
    with pytest.raises(InputError, match=message):
        await session.triggers.every(name, "1s", "new", **options)
    assert list(session.triggers) == [existing_trigger]
    assert existing_trigger.state == "active"
    assert provider.requests == []


async def test_redefinition_removes_previous_trigger(session):
    previous_trigger = await session.triggers.every("tick", "1h", "tick")
    await session.triggers.every("tick", "1h", "new")
    assert previous_trigger.state == "removed"


async def test_undefined_variable_warns_at_definition_and_fails_test_run(session, provider):
    trigger = await session.triggers.every("tick", "1h", "{{changes}}")
    assert "no variable 'changes'" in trigger.warnings[0]
    with pytest.raises(InputError, match="no variable"):
        await session.triggers.test("tick")
    assert provider.requests == []


async def test_warnings_clear_once_path_and_variable_exist(session, tmp_path):
    trigger = await session.triggers.watch("w", "later", "{{limit}}")
    assert len(trigger.warnings) == 2
    (tmp_path / "later").mkdir()
    session.workspace.variables["limit"] = 1
    assert trigger.warnings == []


async def test_trigger_running_in_another_kernel_cannot_be_defined(open_session):
    await open_session().triggers.every("t", "1h", "first kernel")
    with pytest.raises(TriggerError, match="already running in another kernel"):
        await open_session().triggers.every("t", "1h", "second kernel")


async def test_queued_event_runs_only_in_its_own_notebook(open_session, provider):
    session = open_session()
    other_session = open_session("other.ipynb")
    trigger = await session.triggers.every("t", "1h", "own prompt")
    trigger.pause()
    trigger.inbox.enqueue({})
    await session.close()

    other_trigger = await other_session.triggers.every("t", "1h", "other prompt")
    assert other_trigger.inbox.pending_count == 0
    await open_session().triggers.every("t", "1h", "own prompt")
    await wait_until_async(lambda: provider.requests)
    assert provider.requests[0].last_text == "own prompt"


async def test_secret_and_runs_follow_renamed_notebook_but_not_copy(open_session, provider):
    async def define_in_notebook(notebook_name):
        Path(notebook_name).touch()
        session = open_session(notebook_name)
        return session, await session.triggers.webhook("h", "/h", "Got {{body}}", port=0)

    provider.default_reply = MockError(402)
    session, original_trigger = await define_in_notebook("work.ipynb")
    original_trigger.inbox.enqueue({"body": {"n": 1}})
    await session.close()

    Path("work.ipynb").rename("renamed.ipynb")
    session, renamed_trigger = await define_in_notebook("renamed.ipynb")
    assert renamed_trigger.source.secret == original_trigger.source.secret
    assert len(session.triggers.runs()) == 1
    await session.close()

    session, copied_trigger = await define_in_notebook("copy.ipynb")
    assert copied_trigger.source.secret != original_trigger.source.secret
    assert session.triggers.runs().empty


async def test_run_now_ignores_double_click_and_is_cancelled_by_removal(session, provider):
    trigger = await session.triggers.every("t", "1h", "Go")
    trigger.run_now()
    trigger.run_now()
    await wait_until_async(lambda: not trigger.is_manual_run_pending)
    trigger.run_now()
    session.triggers.supervisor.schedule_removal(trigger)
    await wait_until_async(lambda: not list(session.triggers))
    await session.current_chat.ask("Last")
    assert [request.last_text for request in provider.requests] == ["Go", "Last"]


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"fersh": True}, "no option 'fersh'. Did you mean 'fresh'"),
        ({"allow": [len]}, "takes the names of tools"),
        ({"notify": Path("log.md")}, "must be file:PATH"),
        ({"call": pd.DataFrame({"x": [1]})}, "must be a function"),
        ({"port": "8765"}, "port must be a number or None, got str"),
        ({"port": 65536}, "must be 1 to 65535.*got 65536"),
    ],
)
async def test_keyword_with_wrong_name_or_type_raises_input_error(session, options, expected_message):
    with pytest.raises(InputError, match=expected_message):
        await session.triggers.webhook("t", "/t", "{{result}}", **{"port": 0} | options)


async def test_watch_test_event_with_non_string_path_raises_input_error(session):
    await session.triggers.watch("t", "inbox", "{{files}}")
    with pytest.raises(InputError, match="path of each change must be a string"):
        await session.triggers.test("t", {"path": 3})


def test_cell_test_event_that_is_not_an_object_raises_input_error():
    with pytest.raises(InputError, match="cell must be an object"):
        CellSource(None, failed=False).create_test_event({"cell": "x"})
