"""Evicting attachments at the store's size limit, and clearing the store's caches."""

from pathlib import Path

import pytest

from agsdk_notebook import OmissionWarning
from agsdk_notebook.store import history
from tests.support.cells import ask_in_cell


async def run_table_job(open_session):
    await open_session("rows.ipynb").current_chat.each(list(range(40)), "{{row}}")


@pytest.fixture
async def full_session(open_session, provider, monkeypatch):
    """Return a session that stored 40 row replies, and then five attachments of which two fit the size limit."""
    monkeypatch.setattr(history, "MAX_STORED_ATTACHMENT_BYTES", 250_000)
    provider.default_reply = "x" * 9000
    await run_table_job(open_session)
    session = open_session()
    for index in range(5):
        Path("big.pdf").write_bytes(bytes([index]) * 100_000)
        await ask_in_cell(session.current_chat, None, str(index), attach="big.pdf")
    provider.requests.clear()
    return session


async def test_size_limit_evicts_oldest_attachments(full_session, open_session, provider):
    assert full_session.store().set_index("kind").megabytes["snapshots"] < 0.3
    chat = await open_session().resume()
    with pytest.warns(OmissionWarning, match=r"big\.pdf: 1 attachment omitted \(it is no longer stored\)"):
        await chat.ask("next")
    is_evicted = ["no longer stored" in text for text in provider.requests[0].texts[:10:2]]
    assert is_evicted == [True, True, True, False, False]


async def test_size_limit_does_not_evict_cached_replies(full_session, open_session, provider):
    await run_table_job(open_session)
    assert provider.requests == []


async def test_clear_store_deletes_replies_and_snapshots_and_keeps_history(full_session, open_session, provider):
    await run_table_job(open_session)
    chat = await open_session().resume()
    await chat.ask("before clearing")

    full_session.clear_store()

    item_counts = full_session.store().set_index("kind")["items"]
    assert item_counts["records"] == 0
    assert item_counts["snapshots"] == 0
    assert item_counts["history"] == 8
    chat = await open_session().resume()
    await chat.ask("after clearing")
    assert len(provider.requests[-1].texts) == 13
