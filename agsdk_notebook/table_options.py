"""The options of table jobs. Each declaration gives the Python keyword, the flag of `%%agent` and its validation."""

import argparse
import typing
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, TypedDict

from agsdk_notebook.arguments import convert_whole_number
from agsdk_notebook.budget import PERIODS, SpendingLimit
from agsdk_notebook.errors import InputError, suggest_name


@dataclass(frozen=True)
class Flag:
    """The flag of a keyword. Without `metavar` it is boolean, and the `metavar` N requires a positive integer."""

    help: str
    metavar: str | None = None
    argparse_options: dict[str, Any] = field(default_factory=dict)
    #: The flag's name, if it is not derived from the keyword.
    name: str = ""


def parse_budget(text: str) -> int | str:
    """Return a token budget as an integer, and any other budget as `text`. Raise `ArgumentTypeError` if invalid."""
    try:
        limit = SpendingLimit.parse(text, periods=PERIODS)
    except InputError as error:
        raise argparse.ArgumentTypeError(str(error).rstrip(".")) from None
    return text if limit.is_dollars or limit.period else int(limit.amount)


def split_truth(text: str) -> tuple[str, str]:
    """Return the FIELD and the SOURCE of `--truth [FIELD=]SOURCE`. An absent FIELD is an empty string."""
    field_name, separator, source = text.partition("=")
    return (field_name, source) if separator else ("", text)


class JobOptions(TypedDict, total=False):
    """The keywords of every table job."""

    max_cost: Annotated[
        int | str | None,
        Flag("approve spending up to this limit, such as $5 or 8m tokens", "AMOUNT", {"type": parse_budget}),
    ]
    concurrency: Annotated[int | None, Flag("the maximum number of concurrent requests", "N")]


class BatchOptions(TypedDict, total=False):
    """The keyword of a table job whose requests do not depend on each other."""

    batch: Annotated[bool | None, Flag("use the provider's batch API, at half price; it can take a day")]


class RequestOptions(TypedDict, total=False):
    """The keywords of `Chat.ask` and of every table operator."""

    #: Overrides the chat's model: a name, or a pydantic-ai model.
    model: object
    #: Send a new request even if an answer is cached.
    again: bool
    #: The namespace for `{{name}}`, instead of the chat's.
    variables: Mapping[str, Any] | None


class PromptOptions(RequestOptions, total=False):
    """The keywords that `Chat.ask` and `Chat.each` share."""

    #: A file or a value to send, or a list of them.
    attach: object
    #: The type of each answer: a type that pydantic supports, or a JSON Schema dict.
    schema: object


class EvaluationOptions(TypedDict, total=False):
    """The keywords with which `Chat.each` and `Chat.match` test a prompt."""

    sample: Annotated[int | None, Flag("process only N random rows; a larger sample includes them", "N")]
    #: A column's name, or a Series.
    truth: Annotated[
        object, Flag("score the answers against this column or Series variable, or FIELD=COLUMN", "COLUMN")
    ]


class MapOptions(PromptOptions, JobOptions, BatchOptions, EvaluationOptions, total=False):
    """The keywords of `Chat.each`."""

    limit: Annotated[int | None, Flag("process only the first N rows", "N")]
    tools: Annotated[
        Sequence[str | Callable[..., Any]] | None,
        Flag("let each row call this function; repeatable", "FUNC", {"action": "append", "dest": "tools"}, "--tool"),
    ]
    pack: Annotated[int | None, Flag("send up to N rows in one request, which costs less", "N")]
    votes: Annotated[int | None, Flag("get N independent answers for each row, and keep the majority's", "N")]


class DedupeOptions(RequestOptions, JobOptions, total=False):
    """The keywords of `Chat.dedupe`."""

    candidates: Annotated[
        int | None, Flag("offer each row its N nearest rows; by default 10, or all of up to 100", "N")
    ]
    embed: Annotated[
        Callable[[list[str]], Any] | None,
        Flag("find candidates by meaning, with this function from a list of texts to vectors", "FUNC"),
    ]


class MatchOptions(DedupeOptions, BatchOptions, EvaluationOptions, total=False):
    """The keywords of `Chat.match`."""


class RankOptions(RequestOptions, JobOptions, total=False):
    """The keywords of `Chat.rank`."""

    top: Annotated[int | None, Flag("the number of rows to return; by default 10", "N")]


def _get_flags(options_type: type) -> dict[str, Flag]:
    hints = typing.get_type_hints(options_type, include_extras=True)
    return {name: hint.__metadata__[0] for name, hint in hints.items() if typing.get_origin(hint) is Annotated}


#: The flags that each operator takes, by keyword.
FLAGS_BY_OPERATOR = {
    "each": _get_flags(MapOptions),
    "over": _get_flags(JobOptions),
    "match": _get_flags(MatchOptions),
    "dedupe": _get_flags(DedupeOptions),
    "rank": _get_flags(RankOptions),
}
FLAGS = {name: flag for flags in FLAGS_BY_OPERATOR.values() for name, flag in flags.items()}


def format_flag(keyword: str) -> str:
    flag = FLAGS.get(keyword)
    return flag.name if flag and flag.name else f"--{keyword.replace('_', '-')}"


def format_operators(keyword: str) -> str:
    """Return the operators that take `keyword`, as in "--each or --over"."""
    *others, last = (format_flag(operator) for operator, flags in FLAGS_BY_OPERATOR.items() if keyword in flags)
    return f"{', '.join(others)} or {last}" if others else last


def add_flags(add_argument: Callable[..., object]) -> None:
    """Call `add_argument(name, help, metavar, **argparse_options)` for each flag. An absent flag parses to None."""
    for name, flag in FLAGS.items():
        argparse_options = {"default": None} | ({"type": int} if flag.metavar == "N" else {}) | flag.argparse_options
        add_argument(format_flag(name), f"with {format_operators(name)}: {flag.help}", flag.metavar, **argparse_options)


def normalize_keywords(options: Any, options_type: type, operator: str | None) -> None:
    """Convert the numbers in `options` to built-in types, in place.

    Raises:
        InputError: `options_type` lacks a keyword, `operator` does not take it, or a count is invalid.
    """
    for name, value in options.items():
        flag = FLAGS.get(name)
        if flag and value is not None and name not in FLAGS_BY_OPERATOR.get(operator or "", {}):
            raise InputError(
                f"{format_flag(name)} ({name}=) requires {format_operators(name)}. Add that, or remove the option."
            )
        if name not in options_type.__annotations__:
            raise InputError(f"There is no option {name!r}.{suggest_name(name, options_type.__annotations__)}")
        if not flag or value is None:
            continue
        number = options[name] = convert_whole_number(value)
        if flag.metavar == "N" and not (isinstance(number, int) and number > 0):
            raise InputError(
                f"{format_flag(name)} must be a positive integer, got {value!r}. In Python, the keyword is {name}=."
            )
