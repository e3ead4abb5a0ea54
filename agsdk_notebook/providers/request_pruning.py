"""Pruning of a request's messages: duplicate values, and duplicate, unsupported or excess attachments.

Each removed part is replaced with a placeholder text that the model reads.
"""

from collections.abc import Sequence
from dataclasses import replace

from agsdk_notebook.messages import MAX_MEDIA_BYTES, MISSING_MEDIA_KEY, Media, Message, Part, Text, ToolResult
from agsdk_notebook.providers.base import ModelCapabilities
from agsdk_notebook.turn import Omission

_MIN_DEDUPLICATED_CHARACTERS = 300


def prune_messages(messages: Sequence[Message], capabilities: ModelCapabilities | None = None) -> tuple[Message, ...]:
    """Return the messages to send. The first copy of a duplicate is kept, so that the request prefix is cacheable."""
    if len(messages) == 1 and messages[0].is_plain_text:  # Most table rows.
        return tuple(messages)
    pruner = _MessagePruner(capabilities, {media.digest for media in find_evicted_media(messages)})
    return tuple([message if message.is_plain_text else pruner.prune_message(message) for message in messages])


def list_omitted_media(messages: Sequence[Message], capabilities: ModelCapabilities) -> list[Omission]:
    """Return an omission for each attachment that is unsupported, evicted or no longer in the store."""
    all_media = (media for message in messages for media in message.media)
    reasons = [
        (media.name, "this model cannot read its type")
        for media in all_media
        if capabilities.get_unsupported_reason(media)
    ]
    reasons += [(media.name, "newer attachments fill the size limit") for media in find_evicted_media(messages)]
    texts = (text for message in messages for text in message.get_parts(Text))
    reasons += [
        (text.key_parts[1], "it is no longer stored") for text in texts if text.key_parts[:1] == (MISSING_MEDIA_KEY,)
    ]
    return [Omission(name, 1, "attachment", reason) for name, reason in reasons]


def find_evicted_media(messages: Sequence[Message]) -> list[Media]:
    """Return the attachments that exceed `MAX_MEDIA_BYTES` when sizes are summed from newest to oldest."""
    newest_first = {
        media.digest: media for message in reversed(messages) if message.media for media in reversed(message.media)
    }
    total_bytes = 0
    evicted_media = []
    for media in newest_first.values():
        total_bytes += len(media.data)
        if total_bytes > MAX_MEDIA_BYTES:
            evicted_media.append(media)
    return evicted_media


class _MessagePruner:
    """Prunes the messages of one request, which must be passed in order."""

    def __init__(self, capabilities: ModelCapabilities | None, evicted_digests: set[str]) -> None:
        self._capabilities = capabilities
        self._evicted_digests = evicted_digests
        self._last_values: dict[str, str] = {}
        #: The 1-based position of each attachment that an earlier message includes.
        self._position_by_digest: dict[str, int] = {}
        self._sent_media: list[Media] = []

    def prune_message(self, message: Message) -> Message:
        parts: list[Part] = []
        for part in map(self._prune_part, message.parts):
            previous = parts[-1] if parts else None
            if (
                isinstance(part, Text)
                and isinstance(previous, Text)
                and not (part.provider_data or previous.provider_data)
            ):
                parts[-1] = Text(previous.text + part.text)
            else:
                parts.append(part)
        self._last_values |= {text.value_name: text.text for text in message.get_parts(Text) if text.value_name}
        self._position_by_digest = {media.digest: position for position, media in enumerate(self._sent_media, 1)}
        return message.with_parts(parts)

    def _prune_part(self, part: Part) -> Part:
        if isinstance(part, Text) and self._is_duplicate(part):
            return Text(f"[The value of `{part.value_name}` is the same as when it was last sent, above.]")
        if isinstance(part, Media):
            return self._prune_media(part)
        if isinstance(part, ToolResult) and part.media:
            attachments = list(map(self._prune_media, part.media))
            placeholders = "".join(attachment.text for attachment in attachments if isinstance(attachment, Text))
            kept_media = tuple(attachment for attachment in attachments if isinstance(attachment, Media))
            return replace(part, text=part.text + placeholders, media=kept_media)
        return part

    def _is_duplicate(self, part: Text) -> bool:
        return len(part.text) >= _MIN_DEDUPLICATED_CHARACTERS and self._last_values.get(part.value_name) == part.text

    def _prune_media(self, media: Media) -> Media | Text:
        """Return `media`, or its placeholder if it is unsupported, evicted or a duplicate."""
        name = media.name or "An attachment"
        if self._capabilities and (reason := self._capabilities.get_unsupported_reason(media)):
            return Text(f"\n[{name} is {media.canonical_mime_type}, which this model cannot read: {reason}.]")
        if media.digest in self._evicted_digests:
            return Text(f"\n[{name} is left out to make room. If you need it, ask the user to attach it again.]")
        if position := self._position_by_digest.get(media.digest):
            return Text(f"\n[{name} is identical to attached file number {position} of this conversation, above.]")
        self._sent_media.append(media)
        return media
