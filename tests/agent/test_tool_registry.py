"""Adding tools to a chat and removing them."""

import pandas as pd
import pytest

from agsdk_notebook import InputError
from tests.support.provider import make_tool_call


@pytest.mark.parametrize(
    ("tool_names", "error_pattern"),
    [
        pytest.param(["summarise"], "cannot supply summarise's parameter frame", id="unsupported_parameter"),
        pytest.param(["view_file", "sumarise"], "Did you mean 'summarise'", id="misspelled_name"),
    ],
)
def test_add_with_an_invalid_tool_raises_and_adds_nothing(session, chat, tool_names, error_pattern):
    def summarise(frame: pd.DataFrame):
        pass

    session.workspace.variables["summarise"] = summarise
    with pytest.raises(InputError, match=error_pattern):
        chat.tools.add(*tool_names)
    assert chat.tools_frame().empty


async def test_removed_tool_is_omitted_from_later_requests(session, chat, provider):
    session.workspace.variables["get_answer"] = lambda: 1
    chat.tools.add("get_answer")
    provider.enqueue(make_tool_call("get_answer"), "ok")
    await chat.ask("one")
    chat.tools.remove("get_answer")
    await chat.ask("two")
    assert provider.requests[-1].tool_names == []
