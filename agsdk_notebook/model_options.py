"""The model options that `%agent use` and `agsdk check` share."""

import argparse
from dataclasses import dataclass, field
from typing import Any

from agsdk_notebook.budget import parse_token_count


@dataclass(frozen=True)
class ModelOption:
    flag: str
    metavar: str
    help: str
    argparse_options: dict[str, Any] = field(default_factory=dict)


def _parse_count(text: str) -> int:
    if (number := parse_token_count(text)) is None:
        raise argparse.ArgumentTypeError(f"must be a number such as 50000, 50k or 2m, got {text!r}")
    return number


MODEL_OPTIONS = (
    ModelOption("--base-url", "URL", "a custom endpoint; no API key is sent to it without --key-env"),
    ModelOption("--key-env", "VARIABLE", "the environment variable that holds the API key"),
    ModelOption("--api", "API", "responses, chat or messages; by default the provider's own"),
    ModelOption(
        "--header",
        "NAME=VARIABLE",
        "send a header whose value is in an environment variable; repeatable",
        {"action": "append"},
    ),
    ModelOption("--thinking", "LEVEL", "none, minimal, low, medium, high, xhigh or max, as the model allows"),
    ModelOption("--temperature", "X", "from 0 to 2", {"type": float}),
    ModelOption("--max-tokens", "TOKENS", "the maximum length of a reply", {"type": _parse_count}),
    ModelOption(
        "--param",
        "NAME=VALUE",
        "add a field to each request, as JSON or else as text; dots in NAME nest it; repeatable",
        {"action": "append"},
    ),
    ModelOption("--context-window", "TOKENS", "the size of the model's context window", {"type": _parse_count}),
    ModelOption("--priced-as", "MODEL", "use this model's prices, context window and capabilities"),
    ModelOption("--rpm", "N", "the rate limit in requests per minute", {"type": _parse_count}),
    ModelOption("--tpm", "TOKENS", "the rate limit in tokens per minute", {"type": _parse_count}),
)


def get_model_settings(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return the model options in `arguments` as keyword arguments for `Chat.use`."""
    names = (option.flag.removeprefix("--").replace("-", "_") for option in MODEL_OPTIONS)
    return {f"{name}s" if name in ("header", "param") else name: getattr(arguments, name) for name in names}
