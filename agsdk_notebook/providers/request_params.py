"""The request fields that a user adds with `--param`: parsing, validation and merging into a request body."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NoReturn

from agsdk_notebook.errors import InputError
from agsdk_notebook.messages import Json

#: The field that selects a service tier. Gemini accepts both spellings.
SERVICE_TIER_FIELDS = ("service_tier", "serviceTier")
_SETTING_NAME = "--param (params= in Python)"
#: Budgets assume one reply per request, within the output limit that this package sets.
_OUTPUT_LIMIT_PATHS = """max_tokens max_completion_tokens max_output_tokens max_new_tokens max_tokens_to_sample
    n_predict num_predict options.num_predict generationConfig.maxOutputTokens"""
_REPLY_COUNT_PATHS = "n n_cmpl best_of candidateCount generationConfig.candidateCount"
#: By protocol, the fields that `--thinking` sets.
_THINKING_PATHS = {
    "chat": "reasoning_effort reasoning.effort",
    "responses": "reasoning.effort",
    "messages": "thinking.type thinking.budget_tokens output_config.effort",
    "gemini": "generationConfig.thinkingConfig.thinkingBudget generationConfig.thinkingConfig.thinkingLevel",
}
#: By protocol, the other fields that a request body can have.
_MANAGED_PATHS = {
    "chat": "model messages tools response_format stream stream_options.include_usage prompt_cache_options.mode",
    "responses": """model input tools reasoning.summary text.format json_schema include store stream
        prompt_cache_options.mode""",
    "messages": "model system messages tools thinking.display output_config.format cache_control stream",
    "gemini": """model systemInstruction contents tools continuationToken generationConfig.responseMimeType
        generationConfig.responseJsonSchema generationConfig.thinkingConfig.includeThoughts""",
}


def parse_params(params: Mapping[str, Any] | Iterable[str]) -> Json:
    """Return nested request fields from a mapping or from `NAME=VALUE` strings. Dots in a name nest the field.

    Raises:
        InputError: A name is malformed, or a value is not JSON data.
    """
    if isinstance(params, Mapping):
        pairs = list(params.items())
    elif isinstance(params, list | tuple):
        pairs = list(map(_parse_assignment, params))
    else:
        raise InputError(f"params= must be a dict such as {{'top_p': 0.9}}, got {type(params).__name__}.")
    fields: Json = {}
    for name, value in pairs:
        if not isinstance(name, str) or not all(name.split(".")):
            raise InputError(f"{_SETTING_NAME} needs a field name such as top_p or text.verbosity, got {name!r}.")
        try:
            nested_value = json.loads(json.dumps(value, allow_nan=False))
        except (TypeError, ValueError) as error:
            raise InputError(f"The value of {name} in {_SETTING_NAME} must be JSON data: {error}.") from None
        for key in reversed(name.split(".")):
            nested_value = {key: nested_value}
        fields = merge_fields(fields, nested_value)
    return fields


def validate_params(params: Json, protocol: str) -> None:
    """Raise `InputError` if `params` sets a reserved field of `protocol`, or a field inside or above one."""
    if not params:
        return
    if protocol not in _MANAGED_PATHS:
        raise InputError(
            f"pydantic-ai models do not accept {_SETTING_NAME}. "
            "Set `settings` on a pydantic-ai model object, and pass that to `chat.use`."
        )
    paths_by_remedy = {
        "Use --max-tokens (max_tokens= in Python).": _OUTPUT_LIMIT_PATHS,
        "Only one reply per request is read, so omit it.": _REPLY_COUNT_PATHS,
        "Use --temperature (temperature= in Python).": "temperature generationConfig.temperature",
        "Use --thinking (thinking= in Python).": _THINKING_PATHS[protocol],
        "agsdk-notebook sets that field, so omit it.": _MANAGED_PATHS[protocol],
    }
    for path, _ in iter_leaves(params):
        prefix = _normalize_path(path)
        for remedy, reserved_paths in paths_by_remedy.items():
            for reserved_path in reserved_paths.split():
                reserved_prefix = _normalize_path(reserved_path)
                if prefix.startswith(reserved_prefix):
                    raise InputError(f"{_SETTING_NAME} cannot set {path}. {remedy}")
                if reserved_prefix.startswith(prefix):
                    raise InputError(f"{_SETTING_NAME} cannot replace {path}. Set a field in it, as in {path}.NAME.")


def reject_secrets(params: Json, redact: Callable[[str], str]) -> None:
    """Raise `InputError` if `redact` changes a value of `params`, which the store and the record file would contain."""
    for path, value in iter_leaves(params):
        if redact(text := json.dumps(value)) != text:
            raise InputError(
                f"The value of {path} in {_SETTING_NAME} contains a secret, which would be stored. "
                "Send it with --header or --key-env."
            )


def merge_fields(base: Json, overrides: Json) -> Json:
    """Return the recursive union of two JSON objects. `overrides` takes precedence."""
    merged = base | overrides
    for name in base.keys() & overrides.keys():
        if isinstance(base[name], dict) and isinstance(overrides[name], dict):
            merged[name] = merge_fields(base[name], overrides[name])
    return merged


def iter_leaves(fields: Json, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the dotted path and the value of each field that has no nested fields, sorted by path."""
    for name, value in sorted(fields.items()):
        if isinstance(value, dict) and value:
            yield from iter_leaves(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def format_assignments(params: Json) -> list[str]:
    """Return a `NAME=VALUE` string for each field of `params`."""
    return [f"{path}={json.dumps(value, separators=(',', ':'))}" for path, value in iter_leaves(params)]


def _parse_assignment(assignment: object) -> tuple[str, Any]:
    """Return the name and the value of `NAME=VALUE`. A value that is not JSON is a string."""
    name, separator, text = str(assignment).partition("=")
    if not separator:
        raise InputError(f"{_SETTING_NAME} must be NAME=VALUE, as in top_p=0.9, got {assignment!r}.")
    try:
        return name, json.loads(text, parse_constant=_reject_constant)
    except ValueError:
        return name, text


def _reject_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not JSON")


def _normalize_path(path: str) -> str:
    """Return `path` with a trailing dot, and equal for snake case and camel case, since Gemini accepts both."""
    return path.replace("_", "").lower() + "."
