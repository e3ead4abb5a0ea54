"""The redactor that every outbound path uses. It replaces secrets in text, and reports their names."""

import copy
import html
import itertools
import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, Self
from urllib.parse import quote, quote_plus

from agsdk_notebook.messages import Message, Request, Text, ToolResult, cache_per_message
from agsdk_notebook.secret_detection import TEXT_PATTERNS, NamedSecret, find_in_match, find_in_source, find_in_values
from agsdk_notebook.text import to_single_line

#: Replaces each secret in a text.
RedactFunction = Callable[[str], str]
#: A model reads this text, so changing it changes replay keys.
REDACTION_MARKER = "[secret]"
#: A truncated secret is recognised by a prefix of this length.
_PREFIX_CHARACTERS = 12
#: Of the secrets that an output search finds, this many are also replaced where they recur without their key.
#: Each costs a pass over every text.
_MAX_RETAINED_SECRETS = 100


class Redactor:
    """A `RedactFunction` that records the name of each secret that it replaces.

    A redactor derived with `with_secrets_in` or `with_output_search` adds to the same `redacted_names`.
    """

    def __init__(self, secrets: Iterable[NamedSecret] = ()) -> None:
        #: Maps each secret to the name that is reported for it.
        self.secrets: dict[str, str] = {}
        self.redacted_names: set[str] = set()
        #: Each escaped form of a secret, its marker and its name, longest form first.
        self._replacements: list[tuple[str, str, str]] = []
        self._secrets_by_prefix: dict[str, list[str]] = {}
        self._retained_count = 0
        self._searches_output = False
        self._add_secrets(secrets)

    def __call__(self, text: str) -> str:
        """Return `text` with REDACTION_MARKER in place of each secret, whether literal, escaped or truncated."""
        text = self._replace_known_secrets(text)
        if not self._searches_output:
            return text
        retained_count = self._retained_count
        for pattern in TEXT_PATTERNS:
            text = pattern.sub(self._redact_match, text)
        return text if self._retained_count == retained_count else self._replace_known_secrets(text)

    @property
    def notes(self) -> list[str]:
        """One sentence for the user about each redacted secret."""
        # A name can be a dict's key, and so can itself contain a secret.
        redact = self.with_empty_report()
        return [format_note(redact(name)) for name in sorted(self.redacted_names)]

    def report(self, add_note: Callable[[str], None]) -> None:
        """Call `add_note` with each of `notes`."""
        for note in self.notes:
            add_note(note)

    def with_empty_report(self) -> Self:
        """Return a redactor for the same secrets that has its own, empty `redacted_names`."""
        redactor = copy.copy(self)
        redactor.redacted_names = set()
        return redactor

    def with_secrets_in(self, *variables: dict[str, Any], sources: Iterable[str] = ()) -> Self:
        """Return a redactor that also replaces the secrets found in `variables` and in the Python `sources`."""
        redactor = copy.copy(self)
        redactor._add_secrets(itertools.chain(*map(find_in_source, sources), *map(find_in_values, variables)))
        return redactor

    def with_output_search(self) -> Self:
        """Return a redactor that also searches each text that it is given for secret-named keys.

        Never use it on text that the user is asked to approve: a model could hide code under such a key.
        """
        redactor = copy.copy(self)
        redactor._searches_output = True
        return redactor

    def _replace_known_secrets(self, text: str) -> str:
        for form, marker, name in self._replacements:
            if form in text:
                text = text.replace(form, marker)
                self.redacted_names.add(name)
        for prefix, secrets in self._secrets_by_prefix.items():
            if prefix in text and ("..." in text or "…" in text):
                pattern = rf"{re.escape(prefix)}\S{{0,{max(map(len, secrets))}}}?(?=\.\.\.|…)"
                text = re.sub(pattern, self._redact_truncated, text)
        return text

    def _redact_truncated(self, match: re.Match[str]) -> str:
        """Replace `match`, which precedes an ellipsis, if it is the start of a secret. pandas writes these."""
        for secret in self._secrets_by_prefix[match[0][:_PREFIX_CHARACTERS]]:
            if secret.startswith(match[0]):
                self.redacted_names.add(self.secrets[secret])
                return REDACTION_MARKER
        return match[0]

    def _redact_match(self, match: re.Match[str]) -> str:
        """Return the text of `match`, which is of one of TEXT_PATTERNS, without the secrets in it."""
        text = match[0]
        for secret, name in find_in_match(match, may_be_data=True):
            marker = _get_marker(secret)
            if secret == marker:
                continue
            if secret in text:
                text = text.replace(secret, marker)
                self.redacted_names.add(name)
            if self._retained_count < _MAX_RETAINED_SECRETS and secret not in self.secrets:
                self._retained_count += 1
                self._add_secrets([(secret, name)])
        return text

    def _add_secrets(self, secrets: Iterable[NamedSecret]) -> None:
        """Add `secrets` by rebinding the attributes, which copies share. A secret keeps its first name."""
        added: dict[str, str] = {}
        for secret, name in secrets:
            if secret not in self.secrets and REDACTION_MARKER not in secret:
                added.setdefault(secret, name)
        if not added:
            return
        self.secrets = self.secrets | added
        replacements = [
            (form, _get_marker(form), name) for secret, name in added.items() for form in _get_escaped_forms(secret)
        ]
        self._replacements = sorted(self._replacements + replacements, key=lambda item: (-len(item[0]), item[0]))
        long_secrets = sorted(secret for secret in self.secrets if len(secret) > 2 * _PREFIX_CHARACTERS)
        groups = itertools.groupby(long_secrets, key=lambda secret: secret[:_PREFIX_CHARACTERS])
        self._secrets_by_prefix = {prefix: list(group) for prefix, group in groups}


def format_note(name: str) -> str:
    return f"Redacted {to_single_line(name, 80)}: the model sees {REDACTION_MARKER} instead."


def redact_request(request: Request, redact: RedactFunction) -> Request:
    """Return `request` without secrets in its messages, instructions and tool definitions."""
    tools = [
        replace(tool, description=redact(tool.description), parameters=redact_nested(tool.parameters, redact))
        for tool in request.tools
    ]
    messages = request.messages
    # One search of the whole conversation is several times faster than one per message.
    all_text = "\n".join(map(_join_redactable_texts, messages))
    if redact(all_text) != all_text:
        messages = tuple(message.redact(redact) for message in messages)
    elif not tools and redact(system_text := request.instructions + request.appendix) == system_text:
        return request
    return replace(
        request,
        messages=messages,
        instructions=redact(request.instructions),
        appendix=redact(request.appendix),
        tools=tuple(tools),
    )


def redact_preview(preview: str, redactor: Redactor, notes: Iterable[str] = ()) -> str:
    """Return `preview` without secrets, followed by the distinct `notes` and the redactor's own."""
    redacted = redactor(preview)
    return "\n\n".join([redacted, *dict.fromkeys([*notes, *redactor.notes])])


def redact_nested(data: Any, redact: RedactFunction) -> Any:
    """Return `data` with `redact` applied to each nested string, before JSON or a repr escapes it."""
    if isinstance(data, str):
        return redact(data)
    if isinstance(data, dict):
        return {key: redact_nested(value, redact) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return [redact_nested(item, redact) for item in data]
    return data


def restore_redacted_lines(source: str, original_source: str, redact: RedactFunction) -> str:
    """Return `source` with each redacted line replaced by its original from `original_source`.

    Lines with the same redacted form are matched by order, and only if both sources have equally many of them.
    """
    lines = source.split("\n")
    originals_by_redacted_line = defaultdict(list)
    for line in original_source.split("\n"):
        if redact(line) != line:
            originals_by_redacted_line[redact(line)].append(line)
    restorable = {
        redacted_line: iter(originals)
        for redacted_line, originals in originals_by_redacted_line.items()
        if lines.count(redacted_line) == len(originals)
    }
    return "\n".join(next(restorable[line]) if line in restorable else line for line in lines)


@cache_per_message
def _join_redactable_texts(message: Message) -> str:
    return "\n".join(part.text for part in message.parts if isinstance(part, Text | ToolResult))


def _get_marker(secret: str) -> str:
    """Return the replacement for `secret`. A URL's `:password@` keeps its delimiters."""
    return f":{REDACTION_MARKER}@" if secret.startswith(":") and secret.endswith("@") else REDACTION_MARKER


def _get_escaped_forms(secret: str) -> set[str]:
    """Return `secret` as JSON, a repr, CSV, HTML and a URL write it."""
    data = secret.encode(errors="replace")
    quoted = (json.dumps(secret), json.dumps(secret, ensure_ascii=False), repr(secret), repr(data)[1:])
    forms = {secret, *(text[1:-1] for text in quoted), secret.replace('"', '""'), html.escape(secret)}
    forms |= {form.replace("'", "\\'") for form in forms}
    # The store searches serialized JSON, where each of these forms is escaped once more.
    forms |= {json.dumps(form)[1:-1] for form in forms}
    return forms | {quote(data), quote(data, safe=""), quote_plus(data)}
