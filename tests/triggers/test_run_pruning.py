"""Pruning of the run log, which also deletes the stored content of each pruned run's turn."""

from agsdk_notebook.triggers import inbox
from tests.support.provider import make_tool_call
from tests.support.waiting import wait_until_async


async def test_pruned_runs_keep_only_their_usage(open_session, provider, monkeypatch):
    monkeypatch.setattr(inbox, "MAX_STORED_RUNS", 5)
    session = open_session(look_up=lambda: "found")
    provider.enqueue(*[make_tool_call("look_up"), "Done"] * 50)
    trigger = await session.triggers.every("job", "1h", "Go", allow=["look_up"])
    for index in range(50):
        trigger.inbox.enqueue({"index": index})
    await wait_until_async(lambda: trigger.inbox.state.run_count == 50)

    history = session.workspace.history
    turns = history.load_turns([turn.id for turn in history.iterate_turn_usages()])
    assert [bool(turn.prompt or turn.steps or turn.messages) for turn in turns] == [False] * 45 + [True] * 5
    assert history.store.query("SELECT count(*) FROM snapshots")[0][0] == 5
    assert sum(turn.usage.total_tokens for turn in turns) == 100 * 120
