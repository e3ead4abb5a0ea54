"""Context windows from the price list, and costs that a provider reports."""

import random

import genai_prices
import pytest

from agsdk_notebook.providers import model_parser, prices
from agsdk_notebook.usage import Usage
from tests.support.protocols import ChatCompletionsCodec
from tests.support.provider import MockReply, make_sse_response


@pytest.mark.parametrize(
    ("name", "expected_tokens"), [("openai/gpt-5.4-mini", 272_000), ("gemini/models/gemini-3.8-flash", 10**6)]
)
def test_context_window_excludes_tokens_reserved_for_output(name, expected_tokens):
    assert prices.get_context_window(model_parser.parse_model(name)) == expected_tokens


@pytest.mark.parametrize(("reported_cost", "expected_usd"), [(0.5, 0.5), ({"total_cost": 0.5}, 0.5), ("free", None)])
async def test_cost_in_response_is_used_if_numeric(chat, provider, reported_cost, expected_usd):
    usage = {"prompt_tokens": 1, "completion_tokens": 1, "cost": reported_cost}
    provider.enqueue(make_sse_response(ChatCompletionsCodec.build_chunk("stop", content="Hi") | {"usage": usage}))
    turn = await chat.ask("Hi", model="openai/sonar")
    assert turn.usage.cost_usd == expected_usd


async def ask_with_usage(chat, provider, model, usage_fields, **event_fields):
    """Return the usage of a turn whose reply reports 1,000 prompt tokens, 1,000 output tokens and `usage_fields`."""
    usage = {"prompt_tokens": 1000, "completion_tokens": 1000} | usage_fields
    event = ChatCompletionsCodec.build_chunk("stop", content="Hi") | {"usage": usage} | event_fields
    provider.enqueue(make_sse_response(event))
    return (await chat.ask("Hi", model=model)).usage


@pytest.mark.parametrize(("is_byok", "expected_usd"), [(True, 0.21), (False, 0.01)])
async def test_upstream_cost_is_added_only_for_own_key(chat, provider, is_byok, expected_usd):
    fields = {"cost": 0.01, "is_byok": is_byok, "cost_details": {"upstream_inference_cost": 0.2}}
    assert (await ask_with_usage(chat, provider, "openai/m", fields)).cost_usd == pytest.approx(expected_usd)


@pytest.mark.parametrize(
    ("requested_tier", "reported_tier", "price_factor"),
    [
        ("auto", "priority", 2),
        ("flex", "flex", 0.5),
        ("priority", "default", 1),
        ("priority", None, 2),
        ("flex", None, 1),
    ],
)
async def test_cost_follows_reported_service_tier(chat, provider, requested_tier, reported_tier, price_factor):
    chat.use("openai/gpt-6-luna", params={"service_tier": requested_tier})
    usage = await ask_with_usage(chat, provider, None, {}, service_tier=reported_tier)
    assert usage.cost_usd == pytest.approx(0.0006 * price_factor)


async def test_audio_tokens_have_their_own_price(chat, provider):
    usage = await ask_with_usage(chat, provider, "openai/gpt-audio", {"prompt_tokens_details": {"audio_tokens": 1000}})
    assert usage.cost_usd == pytest.approx(0.032 + 0.01)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "usage_fields", "service_tier", "expected_usd"),
    [
        ("gpt-audio-1.5", {"prompt_tokens_details": {"audio_tokens": 1000}}, None, 0.032 + 0.01),
        ("gpt-6-luna", {}, "priority", 0.0012),
    ],
)
async def test_pydantic_ai_cost_follows_audio_and_service_tier(
    chat, provider, monkeypatch, name, usage_fields, service_tier, expected_usd
):
    monkeypatch.setenv("OPENAI_API_KEY", "not-needed")
    model = f"pydantic-ai/openai-chat:{name}"
    usage = await ask_with_usage(
        chat, provider, model, usage_fields | {"total_tokens": 2000}, service_tier=service_tier
    )
    assert usage.cost_usd == pytest.approx(expected_usd)


def test_unit_counts_that_exceed_total_are_priced_as_text():
    model = model_parser.parse_model("openai/gpt-audio")
    assert prices.calculate_cost(model, Usage(1000), None, {"input_audio_tokens": 2000}) == pytest.approx(0.0025)


@pytest.mark.parametrize(
    ("model", "modality", "queries", "expected_usd"),
    [
        ("gemini-2.5-flash-image", "IMAGE", [], 0.03),
        ("gemini-2.5-flash", "TEXT", ["a", "b"], 0.0025 + 0.035),
        ("gemini-3-flash-preview", "TEXT", ["a", "b"], 0.003 + 2 * 0.014),
    ],
)
async def test_gemini_images_and_searches_have_their_own_price(chat, provider, model, modality, queries, expected_usd):
    candidate = {
        "content": {"parts": [{"text": "Hi"}]},
        "finishReason": "STOP",
        "groundingMetadata": {"webSearchQueries": queries},
    }
    usage = {
        "promptTokenCount": 0,
        "candidatesTokenCount": 1000,
        "totalTokenCount": 1000,
        "candidatesTokensDetails": [{"modality": modality, "tokenCount": 1000}],
    }
    provider.enqueue(make_sse_response({"candidates": [candidate], "usageMetadata": usage}))
    assert (await chat.ask("Hi", model=model)).usage.cost_usd == pytest.approx(expected_usd)


@pytest.mark.parametrize(
    ("model", "settings", "is_compacted"),
    [
        ("anthropic/claude-haiku-5-5", {}, True),
        ("anthropic/claude-haiku-5-5", {"context_window": 10**6}, False),
        ("anthropic/claude-sonnet-5", {}, False),
    ],
)
async def test_context_is_compacted_below_price_step(chat, provider, model, settings, is_compacted):
    chat.use(model, **settings)
    provider.enqueue(MockReply("first", usage=(80_000, 20)))
    await chat.ask("One")
    turn = await chat.ask("Two")
    assert bool(turn.summary) == is_compacted
    assert any("costs more above 100,000 tokens" in note for note in turn.notes) == is_compacted


@pytest.mark.parametrize("name", ["openai/gpt-4o", "anthropic/claude-sonnet-4-5", "gemini/gemini-2.5-pro"])
def test_cost_equals_the_list_price_for_any_token_counts(name):
    model = model_parser.parse_model(name)
    rng = random.Random(0)
    for _ in range(30):
        prompt_tokens = rng.choice([50, 150_000, 199_990, 200_010, 300_000])
        cached_tokens = rng.randrange(prompt_tokens)
        output_tokens = rng.randrange(250_000)
        usage = genai_prices.Usage(
            input_tokens=prompt_tokens, cache_read_tokens=cached_tokens, output_tokens=output_tokens
        )
        expected = genai_prices.calc_price(usage, model.name, provider_id=model.service.price_list_id).total_price
        assert prices.calculate_cost(model, Usage(prompt_tokens, cached_tokens, output_tokens)) == float(expected)
