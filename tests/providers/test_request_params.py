"""`--param` and `params=`: parsing, reserved fields, request bodies, replay keys and storage."""

import asyncio
import contextlib

import pytest

from agsdk_notebook import InputError, ModelError, model_options
from agsdk_notebook.magics import parsers
from agsdk_notebook.providers import http, model_parser, request_params
from tests.support.cells import ask_in_cell
from tests.support.record_files import RecordingProject, read_record_lines
from tests.support.tools import Sum, add

GPT = "openai/gpt-6-luna"
GEMINI = "gemini-3.8-flash"
CLAUDE = "anthropic/claude-sonnet-5"


def test_magic_values_are_json_or_text_and_dots_nest():
    line = f"""use {GPT} --param a.b=0.9 --param a.c=x=y --param 'stop=["END"]' --param d=NaN --param e=true"""
    settings = model_options.get_model_settings(parsers.get_agent_line_parser().parse_line(line))
    expected = {"a": {"b": 0.9, "c": "x=y"}, "stop": ["END"], "d": "NaN", "e": True}
    assert model_parser.parse_model(GPT, **settings).params == expected


@pytest.mark.parametrize(
    ("model", "params", "message"),
    [
        (GPT, ["top_p"], "must be NAME=VALUE"),
        (GPT, ["a..b=1"], "needs a field name"),
        (GPT, "top_p=1", "must be a dict"),
        (GPT, {"top_p": {1}}, "must be JSON data"),
        (GPT, {"n": 2}, "one reply per request"),
        (GPT, {"max_tokens": 9}, "Use --max-tokens"),
        (GPT, {"reasoning": {"effort": "low"}}, "cannot set reasoning.effort. Use --thinking"),
        (GPT, {"reasoning": None}, "cannot replace reasoning"),
        (GPT, {"text.format.type": "text"}, "cannot set text.format.type"),
        (CLAUDE, {"thinking.budget_tokens": 9}, "Use --thinking"),
        (GEMINI, {"generation_config.candidate_count": 2}, "one reply per request"),
        (GEMINI, {"generationConfig.maxOutputTokens": 9}, "Use --max-tokens"),
        ("pydantic-ai/openai:gpt-6-luna", {"top_p": 1}, "pydantic-ai model object"),
    ],
)
def test_invalid_or_reserved_param_is_rejected(model, params, message):
    with pytest.raises(InputError, match=message):
        model_parser.parse_model(model, params=params)


async def test_param_with_known_secret_is_rejected(chat, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-0123456789abcdefghij")
    with pytest.raises(InputError, match=r"The value of user .* contains a secret"):
        chat.use(GPT, params={"user": "sk-0123456789abcdefghij"})


async def test_nested_param_is_merged_with_own_fields(chat, provider):
    chat.use(GEMINI, temperature=0, params={"generationConfig.topP": 0.9})
    await chat.ask("Hi")
    config = provider.requests[0].body["generationConfig"]
    assert (config["topP"], config["temperature"]) == (0.9, 0)


@pytest.mark.parametrize("model", ["openai/qwen3", "azure/gpt-6-luna", GEMINI, CLAUDE])
async def test_every_field_of_request_body_is_reserved(chat, provider, model):
    chat.use(model, thinking="low", max_tokens=5000)
    chat.tools.add(add)
    provider.enqueue('{"total": 1}')
    await chat.ask("Hi", schema=Sum)
    for path, value in request_params.iter_leaves(provider.requests[0].body):
        with pytest.raises(InputError, match="cannot set"):
            chat.use(model, params={path: value})


def test_model_override_inherits_params_only_within_provider():
    model = model_parser.parse_model("openrouter/a/b", params={"provider.zdr": True})
    assert model_parser.resolve_model_override(model, "openrouter/c/d").params == {"provider": {"zdr": True}}
    assert model_parser.resolve_model_override(model, GPT).params == {}


@pytest.mark.parametrize(
    ("params", "expected_request_count"), [({}, 1), ({"service_tier": "flex"}, 1), ({"top_p": 0.5}, 2)]
)
async def test_params_except_service_tier_change_replay_key(open_session, provider, params, expected_request_count):
    for settings in ({}, {"params": params}):
        chat = open_session().current_chat
        chat.use(GPT, **settings)
        await ask_in_cell(chat, "a", "Q")
    assert len(provider.requests) == expected_request_count


@pytest.mark.parametrize(("params", "expected"), [({"service_tier": "flex"}, None), ({"top_p": 0.5}, {"top_p": 0.5})])
async def test_clone_without_model_replays_line_recorded_with_params(provider, monkeypatch, params, expected):
    async with contextlib.aclosing(RecordingProject(provider, monkeypatch)) as project:
        chat = project.open_session().current_chat
        chat.use(GPT, params=params)
        recorded_turn = await ask_in_cell(chat, "a", "Q")
        replayed_turn = await ask_in_cell(project.open_clone().current_chat, "a", "Q")
    assert replayed_turn.text == recorded_turn.text
    assert read_record_lines()[0].get("params") == expected


async def test_stored_params_are_restored_only_with_valid_signature(chat):
    chat.use(GPT, params={"top_p": 0.5})
    stored = chat.settings.to_json()
    chat.settings.model = None
    with pytest.raises(InputError, match=r"--param top_p=0\.5"):
        chat.settings.restore_unset(stored | {"model_signature": "0"})
    chat.settings.restore_unset(stored)
    assert chat.settings.model.params == {"top_p": 0.5}


async def test_flex_tier_times_out_after_900_seconds(advance_loop_clock):
    async def wait_for_output():
        async with http.IdleTimeout("model", is_flex_tier=True):
            await asyncio.Event().wait()

    task = asyncio.create_task(wait_for_output())
    while not task.done():
        await advance_loop_clock(6)
    with pytest.raises(ModelError, match="no output for 900 s"):
        await task
