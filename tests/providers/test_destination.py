"""Endpoint selection: data and API keys are sent only to the base URL that the user configured.

Every default base URL is replaced by a loopback stub, so that a broken check cannot reach a real provider.
"""

import asyncio
import os
import random
from dataclasses import replace
from pathlib import Path

import pytest
from aiohttp import web
from google.antigravity import Agent, LocalAgentConfig, LocalOpenAIAgentConfig, types

from agsdk_notebook import Chat, InputError, ModelError, sdk_models
from agsdk_notebook.agent.workspace import Workspace, process_state
from agsdk_notebook.providers.catalog import SERVICES
from agsdk_notebook.sessions import Session
from tests.support.provider import LoopbackServer, MockProvider

PUBLIC_KEY = "public-key-0123456789"
PRIVATE_KEY = "private-key-0123456789"


class CountingServer(LoopbackServer):
    """A server that counts the requests to all of its routes."""

    def __init__(self, routes, port=0, ssl_context=None):
        self.request_count = 0
        counted_routes = [web.route(route.method, route.path, self._wrap(route.handler)) for route in routes]
        super().__init__(counted_routes, port, ssl_context)

    def _wrap(self, handler):
        async def handle_request(request):
            self.request_count += 1
            return await handler(request)

        return handle_request


class CountingProvider(MockProvider, CountingServer):
    """A mock provider whose `request_count` includes capability probes, which `requests` omits."""


@pytest.fixture
def start_server():
    servers = []

    def start_counting_provider():
        servers.append(CountingProvider())
        return servers[-1]

    yield start_counting_provider
    for server in servers:
        server.close()


@pytest.fixture(autouse=True)
def public_server(start_server, monkeypatch):
    """Return a stub that replaces the default endpoint of every provider."""
    server = start_server()
    for name, service in list(SERVICES.items()):
        if service.default_url:
            path = "/v1" if service.default_url.endswith("/v1") else ""
            monkeypatch.setitem(SERVICES, name, replace(service, default_url=server.url + path))
        for variable in service.key_variables:
            monkeypatch.setenv(variable, PUBLIC_KEY)
    monkeypatch.setenv("PRIVATE_KEY", PRIVATE_KEY)
    return server


@pytest.fixture
def private_server(start_server):
    return start_server()


@pytest.fixture
async def session(tmp_path, monkeypatch):
    """Open a session whose workspace is the one that `Chat()` uses, as in a notebook."""
    workspace = Workspace(tmp_path, tmp_path / "work.ipynb")
    monkeypatch.setattr(process_state, "notebook_workspace", workspace)
    session = Session(workspace)
    yield session
    await session.close()


def write_variables(path, variables):
    path.write_text("".join(f'{name} = "{value}"\n' for name, value in variables.items()))


def write_dotenv(**variables):
    write_variables(Path(".env"), variables)


def create_endpoint_config(endpoint, **fields):
    targets = [types.ModelTarget(name="custom", types=[kind], endpoint=endpoint) for kind in types.ModelType]
    return LocalAgentConfig(models=targets, **fields)


@pytest.mark.parametrize(
    ("model", "variable"),
    [
        ("openai/gpt-4o", "OPENAI_BASE_URL"),
        ("openai/gpt-4o", "OPENAI_API_BASE"),
        ("anthropic/claude-sonnet-5", "ANTHROPIC_BASE_URL"),
        ("anthropic/claude-sonnet-5", "ANTHROPIC_API_URL"),
        ("gemini/gemini-3.8-flash", "GOOGLE_GEMINI_BASE_URL"),
        ("gemini/gemini-3.8-flash", "GEMINI_API_BASE"),
        ("azure/gpt-6-luna", "AZURE_OPENAI_ENDPOINT"),
        ("azure/gpt-6-luna", "AZURE_API_BASE"),
        ("openrouter/a/b", "OPENROUTER_BASE_URL"),
        ("ollama/qwen3", "OLLAMA_HOST"),
        ("ollama/qwen3", "OLLAMA_BASE_URL"),
    ],
)
async def test_base_url_in_dotenv_is_rejected_before_any_connection(
    chat, public_server, private_server, tmp_path, model, variable
):
    write_dotenv(**{variable: private_server.url})
    chat.use(model)
    with pytest.raises(ModelError, match="--base-url") as error_info:
        await chat.ask("Hello")
    assert f"{variable} in {tmp_path / '.env'} names {private_server.url}" in str(error_info.value)
    assert public_server.request_count == 0
    assert private_server.request_count == 0


async def test_base_url_in_dotenv_is_rejected_for_table_jobs(chat, public_server, private_server):
    write_dotenv(OLLAMA_HOST=private_server.url)
    chat.use("ollama/qwen3")
    with pytest.raises(ModelError, match="OLLAMA_HOST in"):
        await chat.each(["a", "b"], "Label {{row}}")
    with pytest.raises(ModelError, match="OLLAMA_HOST in"):
        await chat.ask("Summarize", over=["a", "b"])
    assert public_server.request_count == 0
    assert private_server.request_count == 0


async def test_base_url_in_unsupported_environment_variable_is_rejected(
    chat, public_server, private_server, monkeypatch
):
    monkeypatch.setenv("OPENAI_API_BASE", private_server.url)
    with pytest.raises(ModelError, match=r"OPENAI_API_BASE in the environment .* export it as OPENAI_BASE_URL"):
        await chat.ask("Hello", model="openai/gpt-4o")
    assert public_server.request_count == 0


async def test_error_omits_credentials_in_base_url(chat, private_server):
    write_dotenv(OPENAI_BASE_URL=private_server.url.replace("//", "//user:pw@") + "/v1?token=abc")
    with pytest.raises(ModelError, match=f"names {private_server.url}, but"):
        await chat.ask("Hello", model="openai/gpt-4o")


async def test_default_base_url_in_dotenv_is_accepted(chat, public_server):
    write_dotenv(OLLAMA_HOST=public_server.url.replace("http://127.0.0.1", "localhost"))
    await chat.ask("Hello", model="ollama/qwen3")
    assert len(public_server.requests) == 1


async def test_stored_answer_replays_despite_base_url_in_dotenv(chat, public_server, private_server):
    chat.use("openai/gpt-4o")
    stored_results = await chat.each(["a"], "Label {{row}}")
    write_dotenv(OPENAI_BASE_URL=private_server.url)
    replayed_results = await chat.each(["a"], "Label {{row}}")
    assert replayed_results.iloc[0, 0] == stored_results.iloc[0, 0]
    assert len(public_server.requests) == 1


async def test_pydantic_ai_model_is_rejected_until_base_url_is_exported(
    chat, public_server, private_server, monkeypatch
):
    from pydantic_ai.providers.openai import OpenAIProvider

    original_init = OpenAIProvider.__init__

    def initialize_with_stub_default(self):
        original_init(self, base_url=os.environ.get("OPENAI_BASE_URL", f"{public_server.url}/v1"))

    monkeypatch.setattr(OpenAIProvider, "__init__", initialize_with_stub_default)
    write_dotenv(OPENAI_BASE_URL=f"{private_server.url}/v1")
    chat.use("pydantic-ai/openai-chat:gpt-4o")
    with pytest.raises(ModelError, match=r"OPENAI_BASE_URL in .*\.env"):
        await chat.ask("Hello")
    monkeypatch.setenv("OPENAI_BASE_URL", f"{private_server.url}/v1")
    await chat.ask("Hello")
    assert public_server.request_count == 0
    assert len(private_server.requests) == 1


def create_model_object(server):
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    return OpenAIChatModel("gpt-4o", provider=OpenAIProvider(base_url=f"{server.url}/v1"))


async def test_model_object_at_default_endpoint_is_rejected(chat, public_server, private_server):
    write_dotenv(OPENAI_BASE_URL=private_server.url)
    chat.use(create_model_object(public_server))
    with pytest.raises(ModelError, match="OPENAI_BASE_URL in"):
        await chat.ask("Hello")
    assert public_server.request_count == 0


async def test_model_override_is_rejected_if_it_bypasses_base_url_of_model_object(
    chat, public_server, private_server, monkeypatch
):
    monkeypatch.setenv("OPENAI_BASE_URL", f"{public_server.url}/v1")
    chat.use(create_model_object(private_server))
    await chat.ask("Hello")
    with pytest.raises(ModelError, match="would not use the base URL"):
        await chat.ask("Hello", model="pydantic-ai/openai:other")
    assert public_server.request_count == 0


@pytest.mark.parametrize(
    ("endpoint", "variable"),
    [
        (types.GeminiAPIEndpoint(http_headers={"X-Team": "a"}), "GOOGLE_GEMINI_BASE_URL"),
        (types.VertexEndpoint(api_key=PUBLIC_KEY), "GOOGLE_VERTEX_BASE_URL"),
    ],
)
async def test_config_endpoint_is_rejected_before_runtime_starts(chat, private_server, monkeypatch, endpoint, variable):
    # The runtime's default URL cannot be replaced, so no runtime may be able to start.
    monkeypatch.setenv("ANTIGRAVITY_HARNESS_PATH", str(Path("missing-runtime").absolute()))
    write_dotenv(**{variable: private_server.url})
    chat.configure(create_endpoint_config(endpoint))
    for configured_chat in (chat, Chat()):
        with pytest.raises(ModelError, match=rf"{variable} in .*\.env"):
            await configured_chat.ask("Hello")


async def test_openai_config_uses_base_url_of_its_model_target(chat, public_server, private_server):
    target = types.ModelTarget(name="qwen", endpoint=types.GeminiAPIEndpoint(base_url=private_server.url))
    chat.configure(LocalOpenAIAgentConfig(model=target))
    await chat.ask("Hello")
    assert public_server.request_count == 0


def test_openai_config_with_base_url_and_no_model_is_rejected(chat, private_server):
    with pytest.raises(InputError, match="base_url but no model"):
        chat.configure(LocalOpenAIAgentConfig(base_url=private_server.url))


async def test_model_in_dotenv_is_used_and_reported_once(chat):
    write_dotenv(AGSDK_MODEL="openai/gpt-4o")
    first_turn = await chat.ask("One")
    second_turn = await chat.ask("Two")
    note = "AGSDK_MODEL in .env chose the model"
    assert first_turn.model == "openai/gpt-4o"
    assert note in str(first_turn.notes)
    assert note not in str(second_turn.notes)


@pytest.mark.parametrize("model", ["local/weights.gguf", "pydantic-ai/vllm:m"])
def test_model_in_dotenv_is_rejected_if_it_can_name_file_or_url(chat, model):
    Path("weights.gguf").touch()
    write_dotenv(AGSDK_MODEL=model)
    with pytest.raises(InputError, match=r"\.env: AGSDK_MODEL: a project file cannot select"):
        chat.preview("Hello")


async def test_new_chat_inherits_model_and_settings_of_current_chat(session, private_server):
    session.switch("other").use("openai/m", base_url=private_server.url, key_env="PRIVATE_KEY", max_tokens=50)
    assert Chat().model == session.current_chat.model
    assert Chat(temperature=0).model == replace(session.current_chat.model, temperature=0)


async def test_new_chat_inherits_key_of_current_config(chat, public_server):
    chat.configure(LocalAgentConfig(model="gemini-3.8-flash", api_key=PRIVATE_KEY))
    await Chat().ask("Hello")
    assert public_server.requests[0].headers["x-goog-api-key"] == PRIVATE_KEY


async def test_new_chat_inherits_endpoint_and_env_of_current_config(chat, public_server, private_server):
    write_dotenv(AGSDK_MODEL="openai/gpt-4o")
    endpoint = types.GeminiAPIEndpoint(base_url=private_server.url, api_key=PRIVATE_KEY)
    chat.configure(create_endpoint_config(endpoint, env={"TEAM": "a"}))
    async with Chat() as new_chat:
        await new_chat.ask("Hello")
    assert new_chat.config.explicit_fields == {"env": {"TEAM": "a"}}
    assert len(private_server.requests) == 1
    assert public_server.request_count == 0


async def test_sdk_models_defaults_to_model_of_current_chat(chat, public_server, private_server, tmp_path):
    write_dotenv(AGSDK_MODEL="openai/gpt-4o")
    chat.use("openai/m", base_url=private_server.url)
    async with sdk_models() as models, Agent(LocalAgentConfig(models=models, app_data_dir=str(tmp_path))) as agent:
        await (await agent.chat("Hello")).text()
    assert private_server.requests[0].body["model"] == "m"
    assert public_server.request_count == 0


@pytest.mark.parametrize("seed", range(4))
async def test_data_and_keys_reach_only_configured_endpoint(public_server, start_server, tmp_path, monkeypatch, seed):
    rng = random.Random(seed)
    servers = {name: start_server() for name in ("environment", "dotenv", "use", "keyword")}
    servers["public"] = public_server
    monkeypatch.setenv("TEAM_ID", "team-0123456789")
    for index in range(25):
        with monkeypatch.context() as patch:
            directory = tmp_path / str(index)
            directory.mkdir()
            workspace = Workspace(directory)
            patch.setattr(process_state, "notebook_workspace", workspace)
            session = Session(workspace)
            sources = configure_random_sources(rng, session, servers, patch)
            entry_point = rng.choice(["current", "named", "fork", "new", "settings", "base_url", "explicit"])
            override = rng.choice([None, "openai/override"])
            chat = await create_chat(entry_point, session, servers["keyword"])
            (outcome,) = await asyncio.gather(chat.ask("Private data", model=override), return_exceptions=True)
            await session.close()

        case = (sources, entry_point, override, outcome)
        requests = [(name, request) for name, server in servers.items() for request in server.requests]
        contacted_servers = {name for name, server in servers.items() if server.request_count}
        expected_server, expected_key = get_expected_destination(sources, entry_point)
        assert isinstance(outcome, ModelError) == (expected_server is None), case
        assert contacted_servers == {expected_server} - {None}, case
        assert len(requests) == len(contacted_servers), case
        for name, request in requests:
            assert request.headers.get("Authorization") == (expected_key and f"Bearer {expected_key}"), case
            assert ("X-Team" in request.headers) == (name == "use"), case
            assert request.body["model"] == get_expected_model_name(sources, entry_point, override), case
        for server in servers.values():
            server.requests.clear()
            server.request_count = 0


def configure_random_sources(rng, session, servers, patch):
    """Apply a random subset of the configuration sources, and return their names."""
    names = ("environment_url", "dotenv_url", "environment_model", "dotenv_model", "use_model", "use_url")
    sources = [name for name in names if rng.random() < 0.4]
    write_variables(session.workspace.directory / "agsdk.toml", {"model": "openai/toml"})
    dotenv = {}
    if "dotenv_url" in sources:
        dotenv[rng.choice(["OPENAI_BASE_URL", "OPENAI_API_BASE"])] = servers["dotenv"].url
    if "dotenv_model" in sources:
        dotenv["AGSDK_MODEL"] = "openai/dotenv_model"
    write_variables(session.workspace.directory / ".env", dotenv)
    if "environment_url" in sources:
        patch.setenv("OPENAI_BASE_URL", servers["environment"].url)
    if "environment_model" in sources:
        patch.setenv("AGSDK_MODEL", "openai/environment_model")
    if "use_model" in sources:
        session.current_chat.use("openai/use_model")
    if "use_url" in sources:
        headers = {"X-Team": "TEAM_ID"}
        session.current_chat.use("openai/use_url", base_url=servers["use"].url, key_env="PRIVATE_KEY", headers=headers)
    return sources


async def create_chat(entry_point, session, keyword_server):
    match entry_point:
        case "current":
            return session.current_chat
        case "named":
            return session.get_chat("other")
        case "fork":
            return await session.fork("other")
        case "new":
            return Chat()
        case "settings":
            return Chat(temperature=0)
        case "base_url":
            return Chat(base_url=keyword_server.url)
        case "explicit":
            return Chat("openai/explicit")


def get_expected_destination(sources, entry_point):
    """Return the name of the server and the key that it gets. The name is None if the request must be rejected."""
    if entry_point == "base_url":
        return "keyword", None
    if "use_url" in sources and entry_point != "explicit":
        return "use", PRIVATE_KEY
    if "environment_url" in sources:
        return "environment", PUBLIC_KEY
    if "dotenv_url" in sources:
        return None, None
    return "public", PUBLIC_KEY


def get_expected_model_name(sources, entry_point, override):
    if override:
        return "override"
    if entry_point == "explicit":
        return "explicit"
    sources_by_precedence = ("use_url", "use_model", "environment_model", "dotenv_model")
    return next((name for name in sources_by_precedence if name in sources), "toml")
