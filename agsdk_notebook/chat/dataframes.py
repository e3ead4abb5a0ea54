"""History, usage, conversations and tools as DataFrames, whose dtypes are the same with or without rows."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import pandas as pd
import tzlocal

from agsdk_notebook.agent import sdk
from agsdk_notebook.agent.context_window import ConversationContext
from agsdk_notebook.agent.sdk_config import SdkConfig
from agsdk_notebook.agent.steps import from_usage_metadata
from agsdk_notebook.agent.tool_registry import ToolPermissions
from agsdk_notebook.chat import sdk_responses
from agsdk_notebook.chat.sdk_conversation import ChatConversation
from agsdk_notebook.markdown import escape
from agsdk_notebook.store.history import HistoryRepository, StoredConversation
from agsdk_notebook.store.turn_usage import TOTAL_COLUMNS, USAGE_COLUMNS, TurnUsage, UsageTotal, get_usage_values
from agsdk_notebook.store.usage_report import UsageReport
from agsdk_notebook.text import to_single_line
from agsdk_notebook.turn import Turn
from agsdk_notebook.usage import Usage

_HISTORY_DTYPES = {
    "turn": "Int64",
    "step": "Int64",
    "time": "time",
    "origin": "category",
    "source": "category",
    "type": "category",
    "status": "category",
    "content": "string",
    "thinking": "string",
    "tool": "string",
    "arguments": "object",
    "result": "string",
    "error": "string",
    "compacted": "bool",
    "set_aside": "bool",
}
_METRIC_DTYPES = dict.fromkeys(USAGE_COLUMNS, "Int64") | {"cost_usd": "Float64", "seconds": "Float64"}
_USAGE_DTYPES = {
    "chat": "category",
    "turn": "Int64",
    "time": "time",
    "origin": "category",
    "model": "category",
    "status": "category",
    **_METRIC_DTYPES,
}
_USAGE_TOTAL_DTYPES = dict.fromkeys(TOTAL_COLUMNS, "Int64") | _METRIC_DTYPES
_CONVERSATION_DTYPES = {
    "id": "string",
    "chat": "category",
    "updated": "time",
    "turns": "Int64",
    "first": "string",
    "last": "string",
}
#: A notebook displays these columns last, so that the cost or the reply is in view.
_DETAIL_COLUMNS = {*USAGE_COLUMNS, "attempts", "prompt", "event"} - {"total_tokens", "cost_usd"}
_MIN_COLUMN_WIDTHS = dict.fromkeys(("reply", "prompt", "content", "error"), "16em") | dict.fromkeys(
    ("time", "fired", "day", "month"), "7em"
)


def build_frame(rows: Sequence[Sequence[Any]], dtypes: Mapping[str, Any]) -> pd.DataFrame:
    """Build a frame with a column per item of `dtypes`. The dtype "time" converts Unix timestamps to local time."""
    columns = zip(*rows, strict=True) if rows else ([] for _ in dtypes)
    frame = pd.DataFrame(
        {name: _build_column(list(values), dtypes[name]) for name, values in zip(dtypes, columns, strict=True)}
    )
    # Unlike a subclass, an instance attribute reaches neither derived frames nor pickles.
    vars(frame)["_repr_html_"] = functools.partial(_render_html, frame)
    return frame


def _render_html(frame: pd.DataFrame) -> str:
    """Render `frame` with its detail columns last. Its empty columns are only named, below the table."""
    empty_names = [name for name in frame if len(frame) and frame[name].isna().all()]
    table = frame[sorted(frame.columns.drop(empty_names), key=lambda name: name in _DETAIL_COLUMNS)].copy()
    for name in table.select_dtypes("datetimetz"):
        table[name] = table[name].dt.strftime("%Y-%m-%d %H:%M:%S")
    widths: Any = {name: width for name, width in _MIN_COLUMN_WIDTHS.items() if name in table}
    max_rows = pd.get_option("display.max_rows")
    is_truncated = bool(max_rows and len(table) > max_rows)
    html = table.to_html(notebook=True, max_rows=max_rows, show_dimensions=is_truncated, col_space=widths)
    return html + (f"<p>Empty columns: {escape(', '.join(map(str, empty_names)))}</p>" if empty_names else "")


def _build_column(values: list[Any], dtype: Any) -> "pd.Series[Any]":
    if dtype != "time":
        return pd.Series(values, dtype=dtype)
    milliseconds = (pd.Series(values, dtype="float64") * 1000).round()
    return pd.to_datetime(milliseconds, unit="ms", utc=True).dt.as_unit("us").dt.tz_convert(tzlocal.get_localzone())


def build_history_frame(current_turns: Sequence[Turn], all_turns: Sequence[Turn] | None = None) -> pd.DataFrame:
    """Build a row per step of `current_turns`, or of `all_turns` with a `set_aside` column if that is given."""
    ended_turns = [turn for turn in current_turns if turn.has_ended]
    in_context = set(current_turns)
    compacted = {turn for turn in ended_turns if turn.messages} - set(ConversationContext.from_turns(ended_turns).turns)
    rows = [
        (
            turn.number,
            step_number,
            step.created_at,
            turn.origin,
            step.source,
            step.type,
            step.status,
            step.content or None,
            step.thinking or None,
            step.tool,
            step.arguments,
            step.result,
            step.error,
            turn in compacted,
            turn not in in_context,
        )
        for turn in (current_turns if all_turns is None else all_turns)
        if turn.number
        for step_number, step in enumerate(turn.steps, 1)
    ]
    frame = build_frame(rows, _HISTORY_DTYPES)
    if all_turns is None:
        del frame["set_aside"]
    return frame


def build_usage_frame(turns: Iterable[Turn | TurnUsage], *, with_chat_column: bool = False) -> pd.DataFrame:
    rows = [
        (
            turn.chat_name,
            turn.number,
            turn.started_at,
            turn.origin,
            turn.model or None,
            turn.status,
            *get_usage_values(turn.usage),
            turn.duration_seconds,
        )
        for turn in turns
    ]
    frame = build_frame(rows, _USAGE_DTYPES)
    if not with_chat_column:
        del frame["chat"]
    return frame


def build_usage_total_frame(turns: Iterable[Turn | TurnUsage]) -> pd.DataFrame:
    """Build one row of sums. Its last two columns count the turns whose tokens or cost are partly or wholly unknown."""
    total = UsageTotal()
    for turn in turns:
        total.add_turn(turn)
    return build_frame([total.to_row()], _USAGE_TOTAL_DTYPES)


def build_usage_report_frame(report: UsageReport) -> pd.DataFrame:
    """Build a row per group of `report`, with its fields followed by the columns of `build_usage_total_frame`."""
    rows = [(*(name or None for name in group), *total.to_row()) for group, total in report.totals_by_group.items()]
    return build_frame(rows, dict.fromkeys(report.fields, "string") | _USAGE_TOTAL_DTYPES)


def build_conversations_frame(
    stored_conversations: Sequence[StoredConversation], history: HistoryRepository
) -> pd.DataFrame:
    rows = []
    for conversation in stored_conversations:
        prompts = history.load_prompt_previews(conversation.current_turn_ids)
        first_prompt = to_single_line(prompts[0], 80) if prompts else ""
        last_prompt = to_single_line(prompts[-1], 80) if prompts else ""
        short_id = conversation.id[:8]
        rows.append(
            (short_id, conversation.chat_name, conversation.updated_at, len(prompts), first_prompt, last_prompt)
        )
    return build_frame(rows, _CONVERSATION_DTYPES)


def build_tools_frame(permissions: ToolPermissions, config: SdkConfig) -> pd.DataFrame:
    descriptions = {name: tool.spec.description for name, tool in permissions.functions.items()}
    descriptions |= dict.fromkeys(sorted(permissions.builtin_names), "Built into the SDK.")
    descriptions |= config.mcp_tool_descriptions or {
        f"{server}/*": "The tools of an MCP server." for server in config.mcp_server_names
    }
    rows = [
        (name, permissions.requires_approval(name), to_single_line(description, 80))
        for name, description in descriptions.items()
    ]
    return build_frame(rows, {"name": "string", "asks": "bool", "description": "string"})


def history_frame(conversation: sdk.Conversation) -> pd.DataFrame:
    """Return the history of an SDK `Conversation`, with the columns of `Chat.history`.

    There is one row per step, and a streamed answer is a single step.
    """
    frame = build_history_frame(sdk_responses.to_turns(conversation))
    compaction_indices = frame.index[frame["type"] == "COMPACTION"]
    frame["compacted"] = frame.index < (compaction_indices[-1] if len(compaction_indices) else 0)
    return frame


def usage_frame(conversation: sdk.Conversation) -> pd.DataFrame:
    """Return the usage of an SDK `Conversation`, with the columns of `Chat.usage`.

    The SDK keeps only the total and the last turn's usage, so all earlier turns share one row without a
    turn number. A chat's own `conversation` has one row per turn.
    """
    if isinstance(conversation, ChatConversation):
        return build_usage_frame(conversation.transcript.billed_turns)
    total_usage = conversation.total_usage
    last_usage = conversation.last_turn_usage
    earlier_usage = total_usage - last_usage if last_usage else total_usage
    numbered_usages: list[tuple[int | None, Usage]] = [(None, from_usage_metadata(earlier_usage))]
    if last_usage:
        numbered_usages.append((conversation.turn_count, from_usage_metadata(last_usage)))
    return build_usage_frame(
        Turn("", number=turn_number, status="done", usage=usage, started_at=float("nan"))
        for turn_number, usage in numbered_usages
        if usage.total_tokens
    )
