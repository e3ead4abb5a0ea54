"""The private names of other packages on which this package depends."""

import asyncio
import inspect

import anywidget
import pytest
from google.antigravity import types
from google.antigravity.connections.local.local_connection import LocalConnection
from google.antigravity.conversation.conversation import Conversation
from google.antigravity.hooks.hook_runner import HookRunner
from IPython.core.interactiveshell import InteractiveShell
from zmq.eventloop.zmqstream import ZMQStream


async def test_private_attributes_of_dependencies_exist():
    loop = asyncio.get_running_loop()
    names_by_owner = [
        (asyncio, "_enter_task _leave_task _get_running_loop"),
        (InteractiveShell, "_showtraceback"),
        (loop, "_ready _run_once"),
        (loop.call_soon(int), "_context"),
        (HookRunner(), "_pre_step_hooks _post_step_hooks"),
        (Conversation(None), "_connection"),
        (Conversation, "_last_turn_stop_reason"),
        (types.ChatResponse(None, conversation=None), "_conversation"),
        (anywidget.AnyWidget, "_model_module _model_name _view_module _view_name"),
    ]
    missing_names = [name for owner, names in names_by_owner for name in names.split() if not hasattr(owner, name)]
    assert missing_names == []


@pytest.mark.parametrize(
    ("owner", "method_name", "private_name"),
    [
        (LocalConnection, "__init__", "self._process ="),
        (types.ChatResponse, "_finalize", "._last_turn_stop_reason"),
        (ZMQStream, "_handle_recv", "self._recv_callback"),
        (anywidget.AnyWidget, "__init__", "_ANYWIDGET_ID_KEY"),
    ],
)
def test_dependency_still_uses_private_name(owner, method_name, private_name):
    assert private_name in inspect.getsource(getattr(owner, method_name))
