"""Composition of a user message from a template, the values of its placeholders, and attachments.

The text of the message is hashed into replay keys, except for its notice of omissions.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from agsdk_notebook.errors import InputError
from agsdk_notebook.messages import CacheKeyParts, Media, Message, Text
from agsdk_notebook.redaction import RedactFunction, Redactor, redact_nested
from agsdk_notebook.template import Placeholder, Template
from agsdk_notebook.text import format_code_block, replace_surrogates
from agsdk_notebook.turn import Omission
from agsdk_notebook.values import media
from agsdk_notebook.values.describe import ValueDescription, describe_reference
from agsdk_notebook.values.files import describe_file, describe_whole_file
from agsdk_notebook.values.omissions import format_notice
from agsdk_notebook.values.whole import MAX_WHOLE_CHARACTERS, find_major_omission, require_whole


@dataclass
class Prompt:
    """A user message under construction, with the labels and notes that are shown to the user."""

    texts: list[Text] = field(default_factory=list)
    attachments: list[Media] = field(default_factory=list)
    #: A "name (title)" label for each value in the message.
    value_labels: list[str] = field(default_factory=list)
    #: Notes for the user, such as which secrets were redacted.
    notes: list[str] = field(default_factory=list)
    #: The omissions of every registered value.
    omissions: list[Omission] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(part.text for part in self.texts)

    def append_text(self, text: str, value_name: str = "") -> None:
        """Append `text`. With `value_name` it is a separate part, so that a later request can detect a change."""
        last_part = self.texts[-1] if self.texts else None
        if value_name:
            self.texts.append(Text(text, value_name=value_name))
        elif last_part and not last_part.key_parts and not last_part.value_name:
            self.texts[-1] = Text(last_part.text + text)
        elif text:
            self.texts.append(Text(text))

    def register_value(self, name: str, description: ValueDescription) -> None:
        """Add the value's label, omissions and notes."""
        self.value_labels.append(f"{name} ({description.title})")
        self.omissions += description.omissions
        self.notes += description.notes

    def append_value(self, name: str, description: ValueDescription, heading_key_parts: CacheKeyParts = ()) -> None:
        """Append a value under a heading with its name. `heading_key_parts` replaces the heading in the replay key.

        Raise `InputError` if the total size of the attachments exceeds the limit.
        """
        self.register_value(name, description)
        while self.texts and not self.texts[-1].text.strip():
            self.texts.pop()
        if self.texts:
            self.texts[-1] = replace(self.texts[-1], text=self.texts[-1].text.rstrip())
        heading = f"\n\n`{name}` ({description.title}):"  # Replay keys and stored fingerprints depend on this format.
        if heading_key_parts:
            self.texts.append(Text(heading, heading_key_parts))
        else:
            self.append_text(heading)
        if description.text or not description.attachments:
            self.append_text("\n")
            key_text = None if description.key_text in (None, description.text) else description.key_text
            key_block = None if key_text is None else format_code_block(key_text)
            self.texts.append(Text(format_code_block(description.text), value_name=name, key_text=key_block))
        for attachment in description.attachments:
            self.attachments.append(attachment)
            media.check_size("The sum of the attachments", sum(len(item.data) for item in self.attachments))
            self.append_text(f"\nSee attachment {len(self.attachments)}.", "" if description.text else name)

    def add_attachments(self, items: object, redactor: Redactor, *, send_whole: bool = False) -> None:
        """Append one file or value, or a list of them, and add the redactor's report to `notes`.

        With `send_whole`, raise `InputError` instead of omitting any part of one.
        """
        for position, item in enumerate(items if isinstance(items, list | tuple) else [items], 1):
            if isinstance(item, str | Path):
                name = Path(item).name
                description = describe_whole_file(item, redactor) if send_whole else describe_file(item, redactor)
            else:
                name = item.name if isinstance(item, Media) else f"attachment {position}"
                max_characters = MAX_WHOLE_CHARACTERS if send_whole else 0
                description = describe_reference(name, item, redactor, max_characters=max_characters)
            if send_whole:
                require_whole(description.omissions)
            self.append_value(name, description)
        self.notes += redactor.notes

    def to_message(self) -> Message:
        notices = [Text(format_notice(self.omissions), key_text="")] if self.omissions else []
        return Message("user", (*self.texts, *notices, *self.attachments))


def compose_prompt(
    template: Template,
    descriptions: Mapping[Placeholder, ValueDescription],
    empty_error_message: str = "The prompt is empty. Write a question under the first line of the cell.",
    preceding_attachments: Sequence[Media] = (),
) -> Prompt:
    """Fill in `template`, and raise `InputError` with `empty_error_message` if the result is blank.

    An inline value replaces its placeholder. Any other value follows the prompt, and its name replaces the
    placeholder, so that the model reads an uninterrupted question and learns the variable's name. Attachments are
    numbered after `preceding_attachments`.
    """
    prompt = Prompt(attachments=list(preceding_attachments))
    for segment in template.segments:
        if isinstance(segment, str):
            prompt.append_text(segment)
        elif descriptions[segment].is_inline:
            prompt.append_text(descriptions[segment].text, segment.source)
        else:
            prompt.append_text(f"`{segment.source}`")
    for placeholder, description in descriptions.items():
        if description.is_inline:
            prompt.register_value(placeholder.source, description)
        else:
            prompt.append_value(placeholder.source, description)
    if not prompt.text.strip():
        raise InputError(empty_error_message)
    return prompt


def describe_references(
    placeholders: list[Placeholder],
    variables: Mapping[str, Any],
    redactor: Redactor,
    *,
    max_characters: int = 0,
    suggests_over: bool = False,
) -> dict[Placeholder, ValueDescription]:
    """Resolve and describe each placeholder. Raise `InputError` if one cannot be resolved in `variables`.

    With `suggests_over`, an omission from a table or a list has `--over` as its remedy.
    """
    remedy = " Define it, or put the braces in backticks to send them as typed."
    descriptions = {}
    for placeholder in placeholders:
        key = str(placeholder.path[-1]) if placeholder.path else placeholder.name
        value = placeholder.resolve(variables, remedy)
        description = describe_reference(placeholder.source, value, redactor, key, max_characters=max_characters)
        if suggests_over and find_major_omission(description.omissions) and _has_rows(value):
            *others, last = description.omissions
            last = replace(last, remedy=f"To send all of it, use `--over {placeholder.source}`.")
            description = replace(description, omissions=(*others, last))
        descriptions[placeholder] = description
    return descriptions


def _has_rows(value: object) -> bool:
    is_table = any(media.is_library_instance(value, library, "DataFrame", "Series") for library in ("pandas", "polars"))
    return is_table or isinstance(value, list | tuple)


def describe_whole_references(
    placeholders: list[Placeholder], variables: Mapping[str, Any], redactor: Redactor
) -> dict[Placeholder, ValueDescription]:
    """Describe each placeholder for a table job. Raise `InputError` if one is undefined or cannot be sent whole."""
    descriptions = describe_references(placeholders, variables, redactor, max_characters=MAX_WHOLE_CHARACTERS)
    for description in descriptions.values():
        require_whole(description.omissions)
    return descriptions


def describe_data(value: object, redact: RedactFunction) -> ValueDescription:
    """Describe a value from an event or a row as text or JSON, without truncation. None becomes an empty string."""
    if isinstance(value, dict | list | tuple | bool):
        redacted = redact_nested(value, redact)
        text = json.dumps(redacted, ensure_ascii=False, default=lambda item: redact(str(item)), skipkeys=True)
    else:
        text = "" if value is None else str(value)
    return ValueDescription("data", replace_surrogates(redact(text)), is_inline=True)
