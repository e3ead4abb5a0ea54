"""Validation of `notify=` targets, and escaping of the text that is sent to them."""

import asyncio
import functools
import re
from pathlib import Path

import hypothesis
import pytest
from hypothesis import strategies
from markdown_it import MarkdownIt

from agsdk_notebook import InputError
from agsdk_notebook.triggers import notify_targets
from tests.support.receivers import handle_smtp_session

REPLY_WITH_MARKUP = (
    "<!channel> !here> @everyone <@U1>\nBcc: c@example.org\n\n<a href=x>y</a> ![i](https://example.org/i)"
)


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("json://127.0.0.1/secret-path", "name of a variable"),
        ("UNSET", "holds no URL"),
        ("two_urls", "several URLs"),
        ("invalid_url", "not a valid Apprise URL"),
        ("file:no/such.md", "in an existing directory"),
    ],
)
async def test_invalid_target_is_rejected_without_revealing_url(session, target, message):
    session.workspace.variables["invalid_url"] = "nonsense://secret-path"
    session.workspace.variables["two_urls"] = "json://127.0.0.1/a, json://127.0.0.1/b"
    with pytest.raises(InputError, match=message) as error_info:
        await session.triggers.every("t", "1h", "Hi", notify=target)
    assert "secret-path" not in str(error_info.value)


async def test_missing_apprise_error_names_extra_to_install(session, monkeypatch):
    session.workspace.variables["invalid_url"] = "nonsense://secret-path"
    monkeypatch.setattr(notify_targets.importlib.util, "find_spec", lambda name: None)
    with pytest.raises(InputError, match=r"\[notify]"):
        await session.triggers.every("t", "1h", "Hi", notify="invalid_url")


async def test_mentions_and_tags_in_reply_are_escaped(session, provider, receiver):
    provider.enqueue(REPLY_WITH_MARKUP)
    trigger = await session.triggers.every("t", "1h", "Look", notify="TEAM")
    await trigger.test()
    assert not re.search(r"[<>]|(?<!\w)@\w", receiver.notifications[0]["message"])


async def test_email_is_plain_text_and_reply_cannot_add_recipients(session, provider, monkeypatch):
    received_messages = []
    handle_connection = functools.partial(handle_smtp_session, received_messages=received_messages)
    async with await asyncio.start_server(handle_connection, "127.0.0.1", 0) as smtp_server:
        port = smtp_server.sockets[0].getsockname()[1]
        monkeypatch.setenv("MAIL", f"mailto://127.0.0.1:{port}?from=a@example.org&to=b@example.org&mode=insecure")
        provider.enqueue(REPLY_WITH_MARKUP)
        trigger = await session.triggers.every("t", "1h", "Look", notify="MAIL")
        await trigger.test()
    [(recipients, message)] = received_messages
    assert recipients == ["<b@example.org>"]
    assert message["Bcc"] is None
    assert message.get_content_type() == "text/plain"


async def test_file_has_code_and_tags_as_written(session, provider):
    reply = "It costs $40 & fails if a < b.\n\n```python\nprint('<b>')\n```\n\nFile x, in <module>"
    provider.enqueue(reply)
    trigger = await session.triggers.every("t", "1h", "Look", notify="file:log.md")
    await trigger.test()
    body = Path("log.md").read_text().partition("\n\n")[2]
    assert body == reply.replace("File x, in <module>", "```\nFile x, in <module>\n```") + "\n\n"


MARKUP_FRAGMENTS = [
    "<img src=x>",
    "![i](http://x)",
    "[a](javascript:x)",
    "```",
    "~~~",
    "`",
    "\n",
    "\n\n",
    "> ",
    "- ",
    " ",
]


@hypothesis.given(
    strategies.lists(strategies.lists(strategies.sampled_from(MARKUP_FRAGMENTS)).map("".join), max_size=3)
)
def test_file_of_any_replies_renders_no_image_or_script_link(replies):
    path = Path("log.md")
    path.write_text("")
    for reply in replies:
        notify_targets.send_notification("file:log.md", "t", reply, None, None)
    assert not re.search("<img|<a ", MarkdownIt().render(path.read_text()))
