"""The pydantic-ai adapter: its lazy import, and the opt-out from the provider's response storage."""

import subprocess
import sys

import pytest
from pydantic_ai.models.openai import OpenAIResponsesModel
from pydantic_ai.models.wrapper import WrapperModel


@pytest.mark.parametrize(
    ("make_model", "expected_store"),
    [
        pytest.param(lambda: "pydantic-ai/openai:gpt-6-luna", False, id="responses name"),
        pytest.param(lambda: WrapperModel(OpenAIResponsesModel("gpt-6-luna")), False, id="wrapped object"),
        pytest.param(lambda: OpenAIResponsesModel("gpt-6-luna", settings={"openai_store": True}), True, id="opt-in"),
        pytest.param(lambda: "pydantic-ai/openai-chat:gpt-4o", None, id="chat completions"),
    ],
)
async def test_responses_request_disables_storage_unless_model_object_enables_it(
    chat, provider, monkeypatch, make_model, expected_store
):
    monkeypatch.setenv("OPENAI_API_KEY", "not-needed")
    chat.use(make_model())
    provider.enqueue("Hello.")
    await chat.ask("Hi")
    assert provider.requests[-1].body.get("store") is expected_store


@pytest.mark.slow
@pytest.mark.compatibility
def test_builtin_protocol_does_not_import_pydantic_ai(provider):
    code = "import asyncio, sys, agsdk_notebook as a; asyncio.run(a.Chat().ask('Hi')); print(sorted(sys.modules))"
    assert "'pydantic_ai'" not in subprocess.check_output([sys.executable, "-c", code], text=True)
