"""The `reaction` event source: it matches Slack reactions by emoji and channel, and replies in the thread."""

import importlib.util
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from agsdk_notebook.arguments import check_arguments
from agsdk_notebook.errors import InputError, TriggerError
from agsdk_notebook.messages import Json
from agsdk_notebook.template import Placeholder
from agsdk_notebook.triggers.notify_targets import escape_mentions
from agsdk_notebook.triggers.outbox import Notification
from agsdk_notebook.triggers.sources.base import EventSink, EventSource

if TYPE_CHECKING:
    from agsdk_notebook.triggers.sources.slack_client import SlackClient

#: The outbox stores a thread as the target "slack:CHANNEL/THREAD_TS".
_THREAD_TARGET_PREFIX = "slack:"
#: Slack's limit is 12,000 characters.
_MAX_MESSAGE_CHARACTERS = 11_000
_EMOJI_ALIASES = {"thumbsup": "+1", "thumbsdown": "-1"}


def normalize_emoji(emoji: str) -> str:
    """Return the canonical short code of `emoji`, without colons or a skin tone."""
    name = emoji.strip().strip(":").partition("::")[0].lower()
    return _EMOJI_ALIASES.get(name, name)


class ReactionSource(EventSource):
    """Fires when a user adds `emoji` to a message in `channels` (default: any). Implements `ReactionSubscriber`."""

    kind = "reaction"
    placeholder_names = ("message", "channel", "reaction")
    is_untrusted = True
    has_resource_references = True

    @check_arguments
    def __init__(self, emoji: str, channels: str | Sequence[str] | None = None) -> None:
        self.emoji = normalize_emoji(emoji)
        self.channels = [channels] if isinstance(channels, str) else list(channels or ())
        if not re.fullmatch(r"[\w+'-]+", self.emoji):
            raise InputError(f"{emoji!r} is not an emoji's name. Use Slack's short code, such as robot_face.")
        for channel in self.channels:
            if not isinstance(channel, str) or not re.fullmatch(r"[A-Z0-9]+", channel):
                raise InputError(f"{channel!r} is not a channel id. Copy one like C0123456 from the channel's details.")
        self._client: SlackClient | None = None

    @property
    def description(self) -> str:
        return f":{self.emoji}: in {', '.join(self.channels) or 'any channel'}"

    def matches(self, emoji: str, channel: str) -> bool:
        return normalize_emoji(emoji) == self.emoji and (not self.channels or channel in self.channels)

    def find_conflict(self, other: EventSource) -> str | None:
        if not isinstance(other, ReactionSource) or other.emoji != self.emoji:
            return None
        if not self.channels or not other.channels or set(self.channels) & set(other.channels):
            return f":{self.emoji}: in the same channel"
        return None

    def supports_placeholder(self, placeholder: Placeholder) -> bool:
        return placeholder.name == "message" or placeholder.source in ("channel", "channel.id", "reaction")

    def create_test_event(self, data: Any) -> Json:
        """Build an event from `data`, which is a message's text, a message, or an event with a "message" key."""
        data = data if isinstance(data, dict) else {"text": data}
        event = {"channel": {"id": next(iter(self.channels), "")}, "reaction": self.emoji}
        return event | (data if "message" in data else {"message": data})

    async def open(self, trigger: EventSink) -> None:
        if importlib.util.find_spec("slack_sdk") is None:
            raise TriggerError(
                'Reactions need slack_sdk: run `pip install ".[slack]"` in the agsdk-notebook directory.'
            )
        from agsdk_notebook.triggers.sources.slack_client import SlackClient

        self.trigger = trigger
        self._client = await SlackClient.subscribe(self)

    async def close(self) -> None:
        if self._client:
            await self._client.unsubscribe(self)

    async def fetch_event_details(self, event: Json) -> Json:
        if "message" in event or not self._client:  # A test event already has its message.
            return event
        return event | {"message": await self._client.fetch_message(event["channel"]["id"], event["reacted_to"])}

    def build_replies(self, event: Json, text: str) -> list[Notification]:
        """Split `text` into thread replies of up to _MAX_MESSAGE_CHARACTERS, at line ends where possible."""
        if "reacted_to" not in event:
            return []
        thread_ts = event["message"].get("thread_ts") or event["reacted_to"]
        target = f"{_THREAD_TARGET_PREFIX}{event['channel']['id']}/{thread_ts}"
        chunks = re.findall(
            rf"(?s).{{1,{_MAX_MESSAGE_CHARACTERS}}}(?:\n|\Z)|.{{{_MAX_MESSAGE_CHARACTERS}}}", escape_mentions(text)
        )
        return [Notification(target, "", chunk) for chunk in chunks if chunk.strip()]

    async def deliver_reply(self, notification: Notification) -> bool:
        if not (notification.target.startswith(_THREAD_TARGET_PREFIX) and self._client):
            return False
        channel, _, thread_ts = notification.target.removeprefix(_THREAD_TARGET_PREFIX).partition("/")
        await self._client.post_reply(channel, thread_ts, notification.body)
        return True
