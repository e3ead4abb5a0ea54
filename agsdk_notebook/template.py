"""Prompt templates with placeholders such as `{{a.b[0]}}`.

A placeholder is only a lookup: nothing is called or evaluated, and a substituted value is not expanded again.
The `inspect` tool returns this module's error messages to a model, so rewording them changes replay keys.
"""

import inspect
import re
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from agsdk_notebook.errors import InputError, suggest_name

_NAME = r"[^\W\d]\w*"
_STEP = r"""\.([\w-]+)|\[\s*(?:(-?\d+)|"([^"\n]*)"|'([^'\n]*)')\s*\]"""
_PLACEHOLDER = re.compile(rf"\{{\{{[ \t]*(?P<name>{_NAME})(?P<steps>(?:{_STEP})*+)(?P<rest>.*?)[ \t]*\}}\}}")
#: Double braces around text that starts with a name, whether or not it is a valid placeholder.
_CANDIDATE = re.compile(rf"\{{\{{[ \t]*({_NAME})[^{{}}\n]{{0,500}}\}}\}}")
_FENCE = re.compile(r"^[ \t>]*(?:(`{3,})[^`\n]*|(~{3,}).*)$", re.MULTILINE)
_CODE_SPAN = re.compile(r"(?<!`)(`++)(?:[^\n]|\n(?![ \t]*\n)){1,2000}?(?<!`)\1(?!`)")
_MISSING: Any = object()


@dataclass(frozen=True)
class Placeholder:
    """A reference to the variable `name`, followed by the keys, indexes and attributes in `path`."""

    #: The text between the braces.
    source: str
    name: str
    path: tuple[str | int, ...]

    def resolve(self, variables: Mapping[str, Any], remedy: str = " Define it first.") -> Any:
        """Return the referenced value. Keys and columns take precedence over attributes.

        Raises:
            InputError: The variable is undefined, or a step of `path` is missing, raises or is a method.
                `remedy` ends the message for an undefined variable if no other name is similar.
        """
        if self.name not in variables:
            public_names = (name for name in list(variables) if not name.startswith("_"))
            suggestion = suggest_name(self.name, public_names)
            raise InputError(f"{self}: there is no variable {self.name!r}.{suggestion or remedy}")
        value = variables[self.name]
        for step in self.path:
            try:
                child = _get_item(value, step)
                if child is _MISSING and isinstance(step, str):
                    child = getattr(value, step, _MISSING)
            except Exception as error:
                raise InputError(f"{self}: reading {step!r} raised {error!r}. Refer to another value.") from None
            if child is _MISSING:
                suggestion = suggest_name(str(step), [*_get_labels(value)][:1000] + dir(value))
                raise InputError(f"{self}: this {type(value).__name__} has no {step!r}.{suggestion}")
            if inspect.ismethod(child) or inspect.isbuiltin(child):
                raise _make_expression_error(str(self))
            value = child
        return value

    def resolve_in_event(self, data: Mapping[str, Any], default: object = None) -> Any:
        """Return the referenced item of an event's `data`, or `default` if a step is missing. Read no attributes."""
        value = data.get(self.name)
        for step in self.path:
            value = _get_item(value, str(step).lower() if self.name == "headers" else step)
            if value is _MISSING:
                return default
        return value

    def __str__(self) -> str:
        return "{{" + self.source + "}}"


class Template:
    """A text parsed into `segments`, which alternate between literal text and placeholders."""

    def __init__(self, text: str, *, expand_in_code: bool | Container[str] = False, raw: bool = False) -> None:
        """Parse `text`.

        Args:
            expand_in_code: The names to expand also in Markdown code spans and fences, or True for all names.
            raw: Treat all of `text` as literal.

        Raises:
            InputError: A placeholder contains a call or an unsupported subscript.
        """
        self.segments: list[str | Placeholder] = []
        self._malformed_by_name: dict[str, str] = {}
        literal_start = 0
        if not raw and "{{" in text:
            for candidate in _find_candidates(text, expand_in_code):
                match = _PLACEHOLDER.fullmatch(text, *candidate.span())
                assert match
                if match["rest"].startswith(("(", "[")):
                    raise _make_expression_error(match[0])
                if match["rest"]:
                    self._malformed_by_name[match["name"]] = match[0]
                    continue
                path = tuple(
                    int(step[2]) if step[2] else step[step.lastindex or 0]
                    for step in re.finditer(_STEP, match["steps"])
                )
                placeholder = Placeholder(match["name"] + match["steps"], match["name"], path)
                self.segments += [text[literal_start : match.start()], placeholder]
                literal_start = match.end()
        self.segments.append(text[literal_start:])

    @property
    def placeholders(self) -> list[Placeholder]:
        """The distinct placeholders, in order of first use."""
        return list(dict.fromkeys(segment for segment in self.segments if isinstance(segment, Placeholder)))

    def reject_malformed(self, *known_names: Container[str]) -> None:
        """Raise `InputError` if a malformed placeholder starts with one of `known_names`. Others are literal text."""
        for name, source in self._malformed_by_name.items():
            if any(name in names for names in known_names):
                raise _make_expression_error(source)

    def render(self, render_placeholder: Callable[[Placeholder], str]) -> str:
        """Return the text with each placeholder replaced by the result of `render_placeholder`."""
        return "".join(
            segment if isinstance(segment, str) else render_placeholder(segment) for segment in self.segments
        )


def _make_expression_error(source: str) -> InputError:
    return InputError(
        f"{source}: nothing is called or evaluated. Put the result in a variable, write an odd name as "
        'name["a b"], or put the braces in backticks to send them as typed.'
    )


def _find_candidates(text: str, expand_in_code: bool | Container[str]) -> list[re.Match[str]]:
    """Return the matches of _CANDIDATE that are outside code or allowed by `expand_in_code`, in text order."""
    if expand_in_code is True:
        return list(_CANDIDATE.finditer(text))
    matches = [match for start, end in _find_prose_ranges(text) for match in _CANDIDATE.finditer(text, start, end)]
    if expand_in_code:
        matches += [match for match in _CANDIDATE.finditer(text) if match[1] in expand_in_code]
    return sorted({match.start(): match for match in matches}.values(), key=re.Match.start)


def _find_prose_ranges(text: str) -> Iterator[tuple[int, int]]:
    """Yield the start and end offsets of the parts of `text` that are outside code fences and code spans."""
    start = 0
    opening_fence = ""
    for match in _FENCE.finditer(text):
        fence = match[1] or match[2]
        if not opening_fence:
            yield from _split_at_code_spans(text, start, match.start())
            opening_fence = fence
        elif fence.startswith(opening_fence) and match[0].strip(" \t>\r") == fence:
            start = match.end()
            opening_fence = ""
    if not opening_fence:
        yield from _split_at_code_spans(text, start, len(text))


def _split_at_code_spans(text: str, start: int, end: int) -> Iterator[tuple[int, int]]:
    for span in _CODE_SPAN.finditer(text, start, end):
        yield start, span.start()
        start = span.end()
    yield start, end


def _get_labels(value: Any) -> Any:
    """Return the keys of a mapping, the columns of a DataFrame, the index of a Series, or an empty tuple."""
    if isinstance(value, Mapping):
        return value
    if type(value).__module__.startswith(("pandas", "polars", "geopandas")) and hasattr(value, "__getitem__"):
        return getattr(value, "columns", getattr(value, "index", ()))
    return ()


def _get_item(value: Any, step: str | int) -> Any:
    """Return the item of `value` that has the label `step`, or else that position, or else _MISSING."""
    if type(value) is dict and step in value:  # A table job resolves a column in every row.
        return value[step]
    index = int(step) if re.fullmatch(r"-?\d{1,18}", str(step)) else None
    labels = _get_labels(value)
    for key in (step, str(step), index):
        if key is not None and key in labels:
            return value[key]
    is_positional = isinstance(value, Sequence) or getattr(value, "shape", ()) != ()
    # With integer labels, an integer is never a position, as in pandas.
    has_integer_labels = getattr(getattr(labels, "dtype", None), "kind", "") in ("i", "u")
    if index is not None and is_positional and not has_integer_labels and -len(value) <= index < len(value):
        return getattr(value, "iloc", value)[index]
    return _MISSING
