"""Resuming a stored conversation, and forking a chat."""

import pytest

from agsdk_notebook import InputError
from tests.support.waiting import wait_until_async


@pytest.fixture
async def forked_session(session, provider):
    """Return a session whose main chat has one turn, and whose fork `idea` has a second turn."""
    provider.default_reply = lambda request: f"answer {len(provider.requests)}"
    session.current_chat.system = "Be brief."
    await session.current_chat.ask("shared")
    await session.current_chat.fork(session.get_chat("idea"))
    await session.get_chat("idea").ask("forked")
    return session


async def test_fork_into_existing_chat_replaces_its_context_and_keeps_its_usage(forked_session, provider):
    await forked_session.fork("idea")
    await forked_session.get_chat("idea").ask("forked again")
    assert provider.requests[-1].texts == ["shared", "answer 1", "forked again"]
    assert len(forked_session.get_chat("idea").usage) == 2


async def test_fork_completes_while_triggers_keep_the_chat_busy(session):
    for name in "ab":
        await session.triggers.every(name, "10ms", name, chat="main")
    await wait_until_async(lambda: len(session.current_chat.active_runs) == 2)
    fork = await session.fork("copy")
    assert len(fork.history) >= 4


async def test_resume_without_stored_conversation_raises_input_error(session):
    with pytest.raises(InputError, match="no earlier conversation"):
        await session.resume()


async def test_resume_restores_latest_conversation_of_same_notebook(forked_session, open_session, provider):
    await forked_session.fork("idea")
    await forked_session.get_chat("idea").ask("forked again")
    await forked_session.current_chat.ask("original")
    await open_session("other.ipynb").current_chat.ask("another notebook")

    chat = await open_session().resume()
    await chat.ask("resumed")

    assert provider.requests[-1].texts[::2] == ["shared", "original", "resumed"]
    assert provider.requests[-1].system_prompt.endswith("Be brief.")
    assert len(chat.history) == 6
    assert len(chat.usage) == 3
    assert chat.usage_frame(all=True).chat.tolist() == ["main", "idea", "idea", "main", "main"]


async def test_repeated_resume_keeps_turns_added_since_first_resume(open_session):
    await open_session().current_chat.ask("one")
    session = open_session()
    await session.current_chat.ask("replaced")
    for name in (None, None, "main"):
        chat = await session.resume(name)
        await chat.ask("more")
    assert session.current_chat.history.query("source == 'USER'").content.tolist() == ["one", "more", "more", "more"]
    assert len(session.current_chat.usage) == 5


def test_resume_magic_lists_conversations_and_resumes_by_id(provider, start_kernel):
    for prompts in (["the long one", "its end"], ["one question"]):
        kernel = start_kernel()
        for prompt in prompts:
            kernel.run(f"%%agent\n{prompt}")
    kernel = start_kernel()

    # Without an id, the message refers to --list.
    assert "--list` shows 1 other conversation" in kernel.run("%agent resume").stream_text

    # --list returns the newest conversation first.
    kernel.run("conversations = %agent resume --list")
    rows = kernel.evaluate("conversations[['turns', 'first', 'last']].values.tolist()")
    assert rows == [[1, "one question", "one question"], [2, "the long one", "its end"]]

    # An id selects the older conversation, also when it is already resumed.
    older_id = kernel.evaluate("conversations['id'].tolist()")[1]
    for prompt in ("more", "and more"):
        kernel.run(f"%agent resume {older_id}")
        kernel.run(f"%%agent\n{prompt}")
    assert provider.requests[-1].texts[::2] == ["the long one", "its end", "more", "and more"]

    # The error for an unknown id refers to --list.
    assert "--list" in kernel.try_run("%agent resume nothing").error
