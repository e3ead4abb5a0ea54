"""The earlier turns in a model's context, and their compaction when they exceed the context window."""

import hashlib
import json
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass, replace

from agsdk_notebook.messages import Media, Message, Part, Request, Text, ToolCall, ToolResult, make_text_message
from agsdk_notebook.providers import prices, tokens
from agsdk_notebook.providers.model import Model
from agsdk_notebook.text import truncate
from agsdk_notebook.turn import Turn

DEFAULT_WINDOW_TOKENS = 128_000
#: The fraction of the context window above which the context is compacted.
_MAX_WINDOW_FRACTION = 0.75
#: The largest fraction of a price step that a turn may need by itself, for earlier turns to be compacted below it.
_MAX_PRICE_STEP_FRACTION = 0.7
_WITHHELD_READ_TEXT = "[Left out: the user let another provider read this. If you need it, make the call again.]"
_SUMMARY_INSTRUCTIONS = (
    "Summarise the conversation that follows, for an assistant who must carry it on. Keep names, numbers, "
    "decisions, the user's wishes and open questions. Write at most {words} words, and nothing but the summary."
)


@dataclass(frozen=True)
class ConversationContext:
    """The context that precedes a turn: an optional summary of older turns, then the recent turns."""

    summary: str | None
    #: The turns that are sent verbatim.
    turns: Sequence[Turn]
    token_count: int
    #: The hash of the conversation before each element of `turns`, and after the last.
    prefix_hashes: Sequence[str]

    @classmethod
    def from_turns(cls, turns: Sequence[Turn]) -> "ConversationContext":
        """Build the context of `turns`, with the latest summary whose summarised turns are a prefix of `turns`."""
        turns = [turn for turn in turns if turn.messages]
        hashes = _compute_prefix_hashes(turns)
        prefix_lengths: dict[str | None, int] = {
            key: length for length, turn in enumerate(turns, 1) for key in (turn.id, hashes[length])
        }
        summary = None
        start_index = 0
        for turn in reversed(turns):
            if turn.summary and turn.summarized_context_hash in prefix_lengths:
                summary = turn.summary
                start_index = prefix_lengths[turn.summarized_context_hash]
                break
        context = cls(summary, turns[start_index:], 0, hashes[start_index:])
        # The last turn's token count is valid only if the turns before it are unchanged.
        if turns and turns[-1].prior_context_hash in (None, hashes[-2]):
            return replace(context, token_count=turns[-1].context_tokens)
        return replace(context, token_count=tokens.estimate_message_tokens(context.to_messages()))

    def withhold_notebook_reads(
        self, tool_names: Set[str], model: str, has_consent: Callable[[], bool]
    ) -> "ConversationContext":
        """Return the context without the results of `tool_names` that went to a provider other than `model`'s.

        The results stay if `has_consent()` is true. It is called only if such results exist.
        """
        model_names = {turn.model for turn in self.turns}
        other_models = {name for name in model_names if _parse_provider(name) != _parse_provider(model)}
        affected_turns = {
            turn
            for turn in self.turns
            if turn.model in other_models and any(step.tool in tool_names for step in turn.steps)
        }
        if not affected_turns or has_consent():
            return self
        turns = []
        for turn in self.turns:
            if turn in affected_turns:
                messages = [
                    withhold_tool_results(message, tool_names, _WITHHELD_READ_TEXT) for message in turn.messages
                ]
                turn = replace(turn, messages=messages)
            turns.append(turn)
        return replace(self, turns=turns)

    def to_messages(self) -> list[Message]:
        """Return the messages of `turns`, preceded by the summary and its acknowledgement if there is one."""
        messages = [message for turn in self.turns for message in turn.messages]
        if not self.summary:
            return messages
        summary = make_text_message(
            "user", f"A summary of our conversation so far:\n{self.summary}", ("summary", self.summary)
        )
        return [summary, make_text_message("model", "Noted.", ("summary read",)), *messages]

    def to_text(self, max_characters: int) -> str:
        """Return a transcript of about `max_characters` at most. The longest messages are truncated first."""
        entries = [f"{message.role}: {_format_message(message).strip()}" for message in self.to_messages()]
        entry_limit = max(map(len, entries), default=0)
        while entry_limit > 200 and sum(min(len(entry), entry_limit) for entry in entries) > max_characters:
            entry_limit = int(entry_limit * 0.8)
        return truncate("\n\n".join(truncate(entry, entry_limit) for entry in entries), max_characters)

    def exceeds_window(self, added_tokens: int, window_tokens: int, threshold_tokens: int | None) -> bool:
        """Return True if there are turns to compact and `added_tokens` more would pass the compaction threshold."""
        limit = window_tokens * _MAX_WINDOW_FRACTION
        return bool(self.turns) and self.token_count + added_tokens > min(limit, threshold_tokens or limit)

    def prepare_compaction(self, added_tokens: int, window_tokens: int) -> tuple[Request, int, int]:
        """Plan a compaction after which `added_tokens` more fit in a window of `window_tokens`.

        Returns:
            The request for a summary of the older turns, the summary's maximum length in characters, and the
            number of recent turns to keep verbatim.
        """
        remaining_tokens = max(int(window_tokens * _MAX_WINDOW_FRACTION) - added_tokens, 0)
        kept_turn_count = 0
        kept_tokens = 0
        for turn in reversed(self.turns[1:]):
            kept_tokens += tokens.estimate_message_tokens(turn.messages)
            if kept_tokens > min(window_tokens // 5, remaining_tokens // 2, 8000):
                break
            kept_turn_count += 1
        older_context = replace(self, turns=self.turns[: len(self.turns) - kept_turn_count])
        transcript = older_context.to_text(window_tokens * 3)
        transcript_tokens = tokens.estimate_text_tokens(transcript)
        if transcript_tokens > window_tokens * 0.6:
            transcript = older_context.to_text(int(len(transcript) * window_tokens * 0.6 / transcript_tokens))
        max_words = max(min(remaining_tokens // 8, 800), 30)
        request = Request(
            instructions=_SUMMARY_INSTRUCTIONS.format(words=max_words),
            messages=(make_text_message("user", transcript),),
        )
        return request, max_words * 10, kept_turn_count

    def with_summary(self, summary: str, kept_turn_count: int) -> "ConversationContext":
        """Return a context in which `summary` replaces all but the last `kept_turn_count` turns."""
        compacted = ConversationContext(
            summary, self.turns[len(self.turns) - kept_turn_count :], 0, self.prefix_hashes[-kept_turn_count - 1 :]
        )
        return replace(compacted, token_count=tokens.estimate_message_tokens(compacted.to_messages()))

    def count_trailing_turns(self, message_count: int) -> int:
        """Return how many turns hold the last `message_count` messages. The first turn is never counted."""
        turn_count = 0
        while message_count > 0 and turn_count < len(self.turns) - 1:
            turn_count += 1
            message_count -= len(self.turns[-turn_count].messages)
        return turn_count


def get_compaction_window(model: Model, window_tokens: int, required_tokens: int) -> int:
    """Return the token count within which compaction keeps a request: `window_tokens`, or a lower price step.

    A price step is ignored if the user set the context window, or if `required_tokens` leaves no room for a summary.
    """
    step_tokens = None if model.context_window else prices.get_price_step(model)
    if step_tokens and required_tokens < step_tokens * _MAX_PRICE_STEP_FRACTION:
        return min(window_tokens, step_tokens)
    return window_tokens


def withhold_tool_results(message: Message, tool_names: Set[str], replacement: str) -> Message:
    """Return `message` with `replacement` substituted for each result of a tool in `tool_names`."""
    parts = (
        replace(part, text=replacement, media=(), key_parts=("withheld",), key_text=None)
        if isinstance(part, ToolResult) and part.name in tool_names
        else part
        for part in message.parts
    )
    return Message(message.role, tuple(parts))


def format_message_preview(message: Message) -> str:
    """Return `message` as `--preview` prints it, under a heading with its role."""
    return f"--- {message.role} ---\n" + _format_message(message).removeprefix("\n")


def _parse_provider(model: str) -> str:
    """Return the provider prefix of `model`, a name in the format that `Turn.model` stores."""
    return model.partition(":" if model.startswith("pydantic-ai/") else "/")[0]


def _compute_prefix_hashes(turns: Sequence[Turn]) -> list[str]:
    """Return the hash of each prefix of `turns`, starting with the empty prefix."""
    hasher = hashlib.sha256()
    hashes = [hasher.hexdigest()]
    for turn in turns:
        hasher.update(turn.fingerprint)
        hashes.append(hasher.hexdigest())
    return hashes


def _format_message(message: Message) -> str:
    return "".join(map(_format_part, message.parts))


def _format_part(part: Part) -> str:
    match part:
        case Text():
            return part.text
        case Media():
            return f"\n[{part.name or 'attachment'}: {part.canonical_mime_type}, {len(part.data):,} bytes]"
        case ToolCall():
            return f"\n[call of {part.name}: {json.dumps(part.arguments, ensure_ascii=False)}]"
        case ToolResult():
            outcome = "error" if part.is_error else "result"
            return f"\n[{outcome} of {part.name}: {part.text}]" + "".join(map(_format_part, part.media))
        case _:
            return ""
