"""The catalog of providers (`SERVICES`) and of the traits of known model families."""

import functools
import re
from dataclasses import dataclass, replace
from typing import Literal

THINKING_LEVELS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")


@dataclass(frozen=True)
class ModelTraits:
    """The features and restrictions of a model family."""

    #: The supported thinking levels. Empty for a model without reasoning.
    thinking_levels: tuple[str, ...] = THINKING_LEVELS
    #: Thinking is configured with a token budget instead of a level.
    uses_thinking_budget: bool = False
    thinks_by_default: bool = False
    #: The `thinking.type` that disables thinking in the Messages protocol.
    thinking_disabled_type: str = "disabled"
    #: The level that Gemini gets for "none", if its thinking cannot be disabled.
    lowest_thinking_level: str | None = None
    #: The provider rejects reasoning that was generated with a different system prompt, tools or earlier messages.
    has_prefix_bound_reasoning: bool = False
    #: A request with tools must include the reasoning of every earlier reply.
    requires_reasoning_history: bool = False
    supports_temperature: bool = True
    #: The default `max_tokens` for a protocol that requires one. The model accepts this output limit.
    default_max_tokens: int = 8192
    #: The part of the context window that only the reply can use.
    reserved_output_tokens: int = 0
    supports_schema: bool = True
    #: False for open-weight models, whose servers may enforce a schema with a grammar that prevents tool calls.
    supports_schema_with_tools: bool = True
    supports_tool_result_media: bool = True
    supports_audio: bool = True
    is_chat_api_only: bool = False
    limits_image_pixels: bool = False
    #: Google Search is billed once per request, instead of once per query.
    bills_search_per_request: bool = False


def _parse_levels(names: str) -> tuple[str, ...]:
    return tuple(names.split())


_CLAUDE = ModelTraits(
    _parse_levels("low medium high xhigh max"),
    thinks_by_default=True,
    has_prefix_bound_reasoning=True,
    supports_temperature=False,
    default_max_tokens=64_000,
    limits_image_pixels=True,
)
_CLAUDE_5 = replace(_CLAUDE, thinking_levels=("none", *_CLAUDE.thinking_levels))
_CLAUDE_4 = ModelTraits(uses_thinking_budget=True, has_prefix_bound_reasoning=True, limits_image_pixels=True)
_GPT = ModelTraits(
    _parse_levels("none low medium high xhigh max"), reserved_output_tokens=128_000, supports_audio=False
)
_GEMINI_2 = ModelTraits(
    uses_thinking_budget=True,
    supports_schema_with_tools=False,
    supports_tool_result_media=False,
    bills_search_per_request=True,
)
_OTHER_FAMILY = ModelTraits(supports_schema_with_tools=False)

#: The first pattern that matches the start of the model name applies.
_TRAITS_BY_NAME_PATTERN = {
    r"claude-3": replace(_CLAUDE_4, supports_schema=False),
    r"claude-\w+-4[.-]5": replace(_CLAUDE_4, default_max_tokens=64_000),
    r"claude-\w+-4[.-]6": ModelTraits(
        _parse_levels("none low medium high max"),
        has_prefix_bound_reasoning=True,
        default_max_tokens=64_000,
        limits_image_pixels=True,
    ),
    r"claude-\w+-4[.-][78]": replace(_CLAUDE_5, thinks_by_default=False),
    r"claude-\w+-4": replace(_CLAUDE_4, supports_schema=False),
    r"claude-sonnet-5[.-]5": replace(_CLAUDE_5, thinking_disabled_type="between_tools"),
    r"claude-(haiku-5|(sonnet|opus)-5(?![.-]\d\b))": _CLAUDE_5,
    r"claude": _CLAUDE,
    r"gpt-.*audio": ModelTraits((), supports_schema=False, is_chat_api_only=True),
    r"gpt-(3|4(-|$))": ModelTraits((), default_max_tokens=4096, supports_audio=False),
    r"gpt-4|chatgpt": ModelTraits((), supports_audio=False),
    r"o[134]\b": ModelTraits(_parse_levels("low medium high"), supports_audio=False),
    r"gpt-5(\.\d)?-pro": replace(_GPT, thinking_levels=_parse_levels("medium high xhigh")),
    r"gpt-5(?!\.)": replace(_GPT, thinking_levels=_parse_levels("minimal low medium high")),
    r"gpt-5\.[1-5]": replace(_GPT, thinking_levels=_parse_levels("none low medium high xhigh")),
    r"gpt-6([.\d]*-astra|\.\d-sol)": replace(_GPT, thinking_levels=_parse_levels("low medium high xhigh max")),
    r"gpt-\d": _GPT,
    r"gemini-(1|2\.0|2\.5-flash-image)|gemma-3": replace(_GEMINI_2, thinking_levels=()),
    r"gemma-4": replace(_OTHER_FAMILY, thinking_levels=_parse_levels("minimal high")),
    r"gemini-3\.5-flash-lite": ModelTraits(_parse_levels("minimal low medium high")),
    r"gemini-2\.5-(pro|flash$)": replace(_GEMINI_2, thinking_levels=THINKING_LEVELS[1:]),
    r"gemini-2": _GEMINI_2,
    r"gemini-3[.\d]*-pro": ModelTraits(_parse_levels("low medium high")),
    r"gemini-(3\.[7-9]|4-(argon|carbon))": ModelTraits(
        _parse_levels("none low medium high"), lowest_thinking_level="low"
    ),
    r"gemini-3": ModelTraits(_parse_levels("none minimal low medium high")),
    r"gemini-4": ModelTraits(_parse_levels("none low medium high xhigh"), lowest_thinking_level="low"),
    r"deepseek": replace(_OTHER_FAMILY, requires_reasoning_history=True),
}
#: The token budget of each thinking level, for models with `uses_thinking_budget`.
THINKING_BUDGET_TOKENS = {"minimal": 1024, "low": 1024, "medium": 8192, "high": 24576, "xhigh": 24576, "max": 24576}


@functools.cache
def get_base_name(name: str) -> str:
    """Return the model name `name` in lowercase, without a prefix such as "openai/" or Bedrock's "us.anthropic."."""
    return re.sub(r".*[.:](?=claude|gpt-|gemini)", "", name.rpartition("/")[2].lower())


@functools.cache
def get_model_traits(name: str) -> ModelTraits:
    """Return the traits of the model `name`, or the default traits if its family is unknown."""
    name = get_base_name(name)
    return next(
        (traits for pattern, traits in _TRAITS_BY_NAME_PATTERN.items() if re.match(pattern, name)), _OTHER_FAMILY
    )


Api = Literal["chat", "responses", "messages", "gemini", "pydantic-ai"]
_IMAGE_TYPES = ("image/png", "image/jpeg", "image/webp")
_DOCUMENT_TYPES = (*_IMAGE_TYPES, "image/gif", "application/pdf")
_DOCUMENT_AND_AUDIO_TYPES = (*_DOCUMENT_TYPES, "audio/wav", "audio/mpeg")


@dataclass(frozen=True)
class Service:
    """A provider, whose `name` is the prefix of its model names."""

    name: str
    default_url: str = ""
    url_variable: str | None = None
    key_variables: tuple[str, ...] = ()
    #: Prefixes of the MIME types that the provider's models may support.
    mime_prefixes: tuple[str, ...] = ()
    #: The provider id in genai-prices.
    price_list_id: str | None = None
    example_model: str = ""
    #: The supported protocols. The first is the default.
    apis: tuple[Api, ...] = ("chat",)
    thinking_levels: tuple[str, ...] = THINKING_LEVELS
    max_image_bytes: int | None = None
    #: False for a server that runs on the user's machine.
    is_hosted: bool = True


SERVICES = {
    service.name: service
    for service in [
        Service(
            "gemini",
            "https://generativelanguage.googleapis.com",
            "GOOGLE_GEMINI_BASE_URL",
            ("GEMINI_API_KEY", "GOOGLE_API_KEY"),
            (*_IMAGE_TYPES, "image/heic", "image/heif", "application/pdf", "audio/", "video/"),
            "google",
            example_model="gemini-3.8-flash",  # The default model. A change invalidates users' replay keys.
            apis=("gemini",),
        ),
        Service(
            "openai",
            "https://api.openai.com/v1",
            "OPENAI_BASE_URL",
            ("OPENAI_API_KEY",),
            _DOCUMENT_AND_AUDIO_TYPES,
            "openai",
            example_model="gpt-6-luna",
            apis=("responses", "chat", "messages"),
        ),
        Service(
            "anthropic",
            "https://api.anthropic.com/v1",
            "ANTHROPIC_BASE_URL",
            ("ANTHROPIC_API_KEY",),
            _DOCUMENT_TYPES,
            "anthropic",
            example_model="claude-sonnet-5",
            apis=("messages", "chat"),
            max_image_bytes=7_500_000,  # 10 MB after base64.
        ),
        Service(
            "azure",
            "",
            "AZURE_OPENAI_ENDPOINT",
            ("AZURE_OPENAI_API_KEY",),
            _DOCUMENT_AND_AUDIO_TYPES,
            "azure",
            example_model="DEPLOYMENT",
            apis=("responses", "chat"),
        ),
        Service(
            "openrouter",
            "https://openrouter.ai/api/v1",
            key_variables=("OPENROUTER_API_KEY",),
            mime_prefixes=_DOCUMENT_AND_AUDIO_TYPES,
            price_list_id="openrouter",
            example_model="openai/gpt-6-luna",
            apis=("chat", "responses", "messages"),
        ),
        Service(
            "ollama",
            "http://127.0.0.1:11434",
            "OLLAMA_HOST",
            mime_prefixes=_IMAGE_TYPES,
            example_model="qwen3",
            apis=("chat", "responses", "messages"),
            thinking_levels=("none", "low", "medium", "high"),
            is_hosted=False,
        ),
        Service("pydantic-ai", mime_prefixes=("",), example_model="PROVIDER:NAME", apis=("pydantic-ai",)),
        Service("local", apis=("chat", "responses", "messages"), is_hosted=False),
    ]
}
#: A placeholder for the endpoint of an SDK config, such as Vertex AI, which only the SDK's runtime can call.
SDK_ENDPOINT = Service("sdk", mime_prefixes=("",))
