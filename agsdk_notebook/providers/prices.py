"""List prices and context windows, from the data bundled with genai-prices."""

import contextlib
import functools
from collections.abc import Mapping
from datetime import UTC, datetime
from decimal import Decimal

from agsdk_notebook.errors import InputError
from agsdk_notebook.lazy_imports import defer_import
from agsdk_notebook.providers.catalog import SERVICES
from agsdk_notebook.providers.model import Model
from agsdk_notebook.usage import Usage

with defer_import("httpx2"):  # genai-prices uses httpx2 only to download newer prices.
    import genai_prices
    from genai_prices.types import ModelInfo, TieredPrices

#: A provider id in genai-prices (None to infer it from the model name), and the model name.
_PriceKey = tuple[str | None, str]
#: Pairs of a unit in genai-prices and its count.
_Counts = tuple[tuple[str, int], ...]
#: The items of a `price_context`.
_Context = tuple[tuple[str, str], ...]
#: The `price_context` of a request in a batch.
BATCH_CONTEXT = {"processing": "batch"}


def calculate_cost(
    model: Model,
    usage: Usage,
    price_context: Mapping[str, str] | None = None,
    priced_units: Mapping[str, int] | None = None,
) -> float | None:
    """Return the list price of `usage` in US dollars, or None if the price or the token count is unknown.

    Args:
        model: The model whose prices apply.
        usage: The token counts.
        price_context: The service tier and speed that the response reported. Without them, the result is the higher
            of the standard price and the price of what `model.params` requests.
        priced_units: The counts that have their own price, such as audio tokens or searches.
    """
    if model.is_local and not model.priced_as:
        return 0.0
    price_key = _find_price_key(model)
    if price_key is None or usage.prompt_tokens is None:
        return None
    output_tokens = (usage.output_tokens or 0) + (usage.thought_tokens or 0)
    cache_read_tokens = min(usage.cached_tokens or 0, usage.prompt_tokens)
    cache_write_tokens = min(usage.cache_write_tokens or 0, usage.prompt_tokens - cache_read_tokens)
    prompt_counts = (
        ("input_tokens", usage.prompt_tokens),
        ("cache_read_tokens", cache_read_tokens),
        ("cache_write_tokens", cache_write_tokens),
    )
    unit_counts = tuple([item for item in (priced_units or {}).items() if item[1]])

    def calculate_in_context(context: _Context) -> float:
        if unit_counts:
            with contextlib.suppress(ValueError):  # They exceed the totals if audio and cached tokens overlap.
                return float(_calculate_price(price_key, prompt_counts + unit_counts, output_tokens, context))
        # The price is linear in the output, so rows with the same prompt size share these two cached results.
        prompt_price = _calculate_price(price_key, prompt_counts, 0, context)
        token_price = _calculate_price(price_key, prompt_counts, 1, context) - prompt_price
        return float(prompt_price + output_tokens * token_price)

    cost = calculate_in_context(tuple((price_context or {}).items()))
    if price_context or not model.params:
        return cost
    return max(cost, calculate_in_context(_get_requested_context(model)))


def get_token_prices(
    model: Model, prompt_tokens: int, price_context: Mapping[str, str] | None = None
) -> tuple[float, float] | None:
    """Return the dollars per prompt token and per output token for a prompt of `prompt_tokens`, or None if unknown."""
    prompt_usd = calculate_cost(model, Usage(prompt_tokens), price_context)
    total_usd = calculate_cost(model, Usage(prompt_tokens, output_tokens=1000), price_context)
    if prompt_usd is None or total_usd is None:
        return None
    return prompt_usd / prompt_tokens, (total_usd - prompt_usd) / 1000


def require_price(model: Model) -> None:
    """Raise `InputError` if the cost of `model`, which a budget in dollars needs, is neither listed nor reported."""
    reports_cost = model.provider_name == "openrouter" and model.protocol == "chat" and model.uses_official_endpoint
    if not reports_cost and calculate_cost(model, Usage(prompt_tokens=1)) is None:
        raise InputError(
            f"{model} has no known price, so a budget in dollars cannot be enforced. Give the budget in tokens, "
            "or name a model with the same price: `%agent use … --priced-as MODEL` (priced_as= in Python)."
        )


def check_priced_as(model: Model) -> None:
    """Raise `InputError` if `model.priced_as` is set and is not in the price list."""
    if model.priced_as and _find_price_key(model) is None:
        raise InputError(
            f"--priced-as {model.priced_as}: no price is known for it. "
            "Name a listed model, such as openai/gpt-6-luna (priced_as= in Python)."
        )


def get_context_window(model: Model) -> int | None:
    """Return the listed context window minus the tokens reserved for output, or None if `model` is not listed."""
    price_key = _find_price_key(model)
    model_info = _lookup_model_info(price_key) if price_key else None
    if model_info is None or model_info.context_window is None:
        return None
    reserved_tokens = model.traits.reserved_output_tokens
    if model_info.context_window > 2 * reserved_tokens:
        return model_info.context_window - reserved_tokens
    return model_info.context_window


def get_price_step(model: Model) -> int | None:
    """Return the prompt size in tokens above which the input price of `model` first rises, or None."""
    price_key = _find_price_key(model)
    model_info = _lookup_model_info(price_key) if price_key else None
    input_price = model_info.get_prices(datetime.now(UTC)).input_mtok if model_info else None
    if not isinstance(input_price, TieredPrices):
        return None
    return min((tier.start for tier in input_price.tiers if tier.price > input_price.base), default=None)


def load_price_data() -> None:
    """Load the price list now, so that it does not delay the first answer."""
    _lookup_model_info(("openai", SERVICES["openai"].example_model))


def _get_requested_context(model: Model) -> _Context:
    context = {"service_tier": model.service_tier, "speed": model.params.get("speed")}
    return tuple((name, value) for name, value in context.items() if isinstance(value, str))


def _find_price_key(model: Model) -> _PriceKey | None:
    # The provider's prices do not apply to an open-weight model on the user's server.
    is_open_weight = "oss" in model.name or "gemma" in model.name
    is_self_hosted = is_open_weight and not model.priced_as and not model.uses_official_endpoint
    if is_self_hosted or not model.uses_builtin_client:
        return None
    candidate_keys = _list_candidate_keys(model.provider_name, model.name, model.priced_as)
    return next(filter(_lookup_model_info, candidate_keys), None)


@functools.lru_cache(maxsize=256)
def _list_candidate_keys(provider_name: str, name: str, priced_as: str | None) -> tuple[_PriceKey, ...]:
    price_list_id = SERVICES[provider_name].price_list_id
    if priced_as:
        prefix, _, model_name = priced_as.partition("/")
        if prefix in SERVICES:
            return ((SERVICES[prefix].price_list_id, model_name),)
        return ((price_list_id, priced_as), (None, priced_as))
    if provider_name == "pydantic-ai":
        prefix, _, model_name = name.partition(":")
        return ((prefix.removesuffix("-chat").removesuffix("-responses"), model_name),)
    return ((price_list_id, name.removeprefix("models/")),) if price_list_id else ()


@functools.cache
def _lookup_model_info(price_key: _PriceKey) -> ModelInfo | None:
    provider_id, model_name = price_key
    try:
        return genai_prices.calc_price(genai_prices.Usage(input_tokens=1), model_name, provider_id=provider_id).model
    except LookupError:
        return None


@functools.lru_cache(maxsize=4096)
def _calculate_price(price_key: _PriceKey, counts: _Counts, output_tokens: int, context: _Context) -> Decimal:
    provider_id, model_name = price_key
    usage = genai_prices.Usage(output_tokens=output_tokens, **dict(counts))
    return genai_prices.calc_price(usage, model_name, provider_id=provider_id, price_context=dict(context)).total_price
