"""Validation of the keyword arguments of `chat.ask`."""

import pytest

from agsdk_notebook import InputError


async def test_unknown_keyword_raises_with_suggestion(chat, provider):
    with pytest.raises(InputError, match="Did you mean 'schema'"):
        await chat.ask("Hi", shcema=int)
    assert provider.requests == []
