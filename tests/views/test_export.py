"""Exporting a chat to a Markdown file."""

from pathlib import Path

import pytest

from agsdk_notebook import InputError
from tests.support.provider import MockReply, make_tool_call

EXPORT_PATH = Path("chat.md")


def get_price(item: str) -> int:
    return 5


async def test_export_contains_prompt_tool_call_thoughts_and_answer(session, chat, provider):
    chat.tools.add(get_price)
    provider.enqueue(make_tool_call("get_price", item="</details>"), MockReply("It is **5**.", thoughts="hmm"))
    await chat.ask("What is the price?")
    session.export(EXPORT_PATH)
    for expected in ("Question 1", "What is the price?", "Tool call: get_price", "hmm", "It is **5**."):
        assert expected in EXPORT_PATH.read_text()


async def test_export_omits_images_in_answer(session, chat, provider):
    provider.enqueue("It is **5**.\n\n<img src=x> ![a](http://x/y)")
    await chat.ask("Q")
    session.export(EXPORT_PATH)
    text = EXPORT_PATH.read_text()
    assert "It is **5**." in text
    assert "<img" not in text
    assert "![a]" not in text


async def test_export_redacts_secret_in_prompt(session, chat, monkeypatch):
    monkeypatch.setenv("SHOP_TOKEN", "tok-0123456789abcdef")
    await chat.ask("What of tok-0123456789abcdef?")
    session.export(EXPORT_PATH)
    text = EXPORT_PATH.read_text()
    assert "What of" in text
    assert "tok-0" not in text


async def test_export_omits_undone_turn(session, chat):
    await chat.ask("Kept")
    await chat.ask("Undone")
    await chat.undo()
    assert session.export(EXPORT_PATH) == 1
    assert "Undone" not in EXPORT_PATH.read_text()


async def test_export_overwrites_earlier_export(session, chat):
    await chat.ask("Q")
    for _ in range(2):
        assert session.export(EXPORT_PATH) == 1


async def test_export_of_empty_chat_raises_input_error(session):
    with pytest.raises(InputError, match="no turn"):
        session.export(EXPORT_PATH)


async def test_export_does_not_overwrite_other_markdown_file(session, chat):
    await chat.ask("Q")
    Path("README.md").write_text("Mine")
    with pytest.raises(InputError, match=r"README\.md"):
        session.export("README.md")
    assert Path("README.md").read_text() == "Mine"


@pytest.mark.parametrize("path", ["work.ipynb", "missing/chat.md"])
async def test_export_to_invalid_path_raises_error_that_names_it(session, chat, path):
    await chat.ask("Q")
    with pytest.raises(InputError, match=path):
        session.export(path)
