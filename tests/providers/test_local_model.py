"""The local model on a real llama.cpp server. Scenarios share a test where each would otherwise start a server."""

from pathlib import Path

import aiohttp
import pytest

from agsdk_notebook import Chat, ModelError
from agsdk_notebook.providers import model_parser
from tests.support.waiting import wait_until_async

API_KEY = "sk-test-0123456789"
CITY_SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}


@pytest.fixture(autouse=True)
def local_default_model(provider, monkeypatch):
    """Select no model, so that the default applies. The hosted providers keep their loopback base URLs."""
    monkeypatch.delenv("AGSDK_MODEL")
    monkeypatch.delenv("AZURE_OPENAI_API_KEY")
    monkeypatch.setenv("CPU_LIMIT", "1")


async def test_default_model_without_local_extra_raises_with_alternatives(monkeypatch):
    monkeypatch.setattr(model_parser.importlib.util, "find_spec", lambda name: None)
    monkeypatch.setenv("OPENAI_API_KEY", API_KEY)
    async with Chat() as chat:
        with pytest.raises(ModelError, match=r"%agent use openai/.*\[local\].*GEMINI_API_KEY"):
            await chat.ask("Hi")


async def test_invalid_gguf_file_raises_startup_error():
    Path("broken.gguf").write_text("nothing")
    async with Chat("local/broken.gguf") as chat:
        with pytest.raises(ModelError, match="did not start"):
            await chat.ask("Hi")


@pytest.mark.model
async def test_local_server_answers_requires_token_and_exits_with_parent(monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", API_KEY)
    requested_products = []

    def stock(product: str) -> int:
        """How many units of a product are in stock."""
        requested_products.append(product)
        return 4217

    async with Chat() as chat:
        # The first answer has a note that suggests a provider whose API key is set.
        text_turn = await chat.ask("What is the capital of France?")
        assert "Paris" in text_turn.text
        assert "very small model" in text_turn.notes[0]
        assert "`%agent use anthropic/" in text_turn.notes[0]

        # A schema is enforced, and the note is not repeated.
        schema_turn = await chat.ask("Is 'I love it' positive or negative?", schema={"enum": ["positive", "negative"]})
        assert schema_turn.value == "positive"
        assert schema_turn.notes == []

        # A prompt that exceeds the context window is rejected.
        with pytest.raises(ModelError, match="the context window of local is 8,192"):
            await chat.ask("1, " * 9000)

    # The model calls a tool and uses its result.
    async with Chat(tools=[stock]) as chat:
        tool_turn = await chat.ask("How many lamps are in stock?")
    assert requested_products[0].startswith("lamp")
    assert "4217" in tool_turn.text.replace(",", "")

    # The server listens on loopback, and rejects a request without its token.
    server = chat.workspace.resources.local_models.server
    assert server.url.startswith("http://127.0.0.1:")
    async with aiohttp.ClientSession() as client, client.post(f"{server.url}/v1/chat/completions") as response:
        assert response.status == 401

    # The server exits when its stdin closes, which happens when the kernel is killed.
    server.process.stdin.close()
    assert server.process.wait(30) == 0
    chat.workspace.resources.local_models.stop()


@pytest.mark.model
async def test_second_local_model_waits_for_running_request_of_first(session):
    session.get_chat("first").use("local", context_window=2048)
    session.get_chat("second").use("local", context_window=1024)

    first_run = session.get_chat("first").start("Count from 1 to 30, with commas.")
    await wait_until_async(lambda: first_run.turn.text, timeout=800)
    second_turn = await session.get_chat("second").ask("What is the capital of France?")
    first_turn = await first_run

    assert "30" in first_turn.text
    assert "Paris" in second_turn.text


@pytest.mark.model
async def test_llama_cpp_supports_schemas_and_tools_on_each_protocol(session):
    def stock(product: str) -> int:
        """How many units of a product are in stock."""
        return 4217

    prompts_by_api = {
        "chat": "What is the capital of France?",
        "responses": "What is the capital of France?",
        # llama.cpp enforces no schema on Messages, so a model this small needs the answer in the prompt.
        "messages": 'Reply with exactly {"city": "Paris"}',
    }
    for api, prompt in prompts_by_api.items():
        chat = session.get_chat(api)
        chat.use("local", api=api)
        schema_turn = await chat.ask(prompt, schema=CITY_SCHEMA)
        assert schema_turn.value == {"city": "Paris"}

        await chat.reset()
        chat.tools.add(stock)
        tool_turn = await chat.ask("How many lamps are in stock?")
        assert "4217" in tool_turn.text.replace(",", "")
        assert tool_turn.usage.prompt_tokens > 100


@pytest.mark.model
async def test_local_model_with_thinking_reasons_before_a_typed_answer(chat):
    chat.use("local", thinking="low")
    turn = await chat.ask("A box holds 12 eggs. Dana buys 4 boxes and uses 9 eggs. How many eggs are left?", schema=int)
    assert f"= {turn.value}" in turn.thoughts
    assert turn.usage.thought_tokens > turn.usage.output_tokens
