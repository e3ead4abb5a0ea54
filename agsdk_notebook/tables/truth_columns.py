"""The columns against which each prompt was scored. They stay out of its later runs without `--truth`.

The store has them for every model. A record file has a line for each, so that other users build the same requests.
"""

from dataclasses import replace
from typing import Any

from agsdk_notebook.agent.turn_spec import TurnSpec
from agsdk_notebook.agent.workspace import Workspace
from agsdk_notebook.messages import Reply, Request, make_text_message
from agsdk_notebook.providers.replay.cache import ReplayCache
from agsdk_notebook.store import key_value
from agsdk_notebook.tables import rows

#: It is hashed into stored keys.
_KEY_PREFIX = "truth columns"


def load_truth_columns(spec: TurnSpec, workspace: Workspace, prompt: str, table: Any) -> list[str]:
    """Return the columns of `table` against which `prompt` was scored."""
    if not rows.is_frame(table):
        return []
    stored_columns = _load_stored_columns(workspace, prompt)
    cache = _open_record_file_cache(spec, workspace)
    return [
        column
        for column in map(str, table.columns)
        if column in stored_columns or (cache and cache.find_record(_build_marker_request(prompt, column)))
    ]


async def save_truth_columns(spec: TurnSpec, workspace: Workspace, prompt: str, columns: list[str]) -> None:
    """Add `columns` to those against which `prompt` was scored."""
    if not columns:
        return
    all_columns = sorted({*_load_stored_columns(workspace, prompt), *columns})
    key_value.set_value(workspace.store, key_value.make_key(_KEY_PREFIX, prompt), columns=all_columns)
    if cache := _open_record_file_cache(spec, workspace):
        for column in columns:
            request = _build_marker_request(prompt, column)
            key, record = cache.claim_key(request)
            if record is None:
                cache.register_pending(key, request)
                cache.record_reply(key, Reply(make_text_message("model", f"Scored against the column {column}.")))
                await cache.commit(key)
        cache.save_to_record_file()  # The job reports a failure to write when it saves its answers.


def _load_stored_columns(workspace: Workspace, prompt: str) -> list[str]:
    stored = key_value.get_value(workspace.store, key_value.make_key(_KEY_PREFIX, prompt))
    return list(stored["columns"]) if stored else []


def _open_record_file_cache(spec: TurnSpec, workspace: Workspace) -> ReplayCache | None:
    """Return a cache that reads the record file even with `--again`, or None if there is no such file."""
    if workspace.record_file is None:
        return None
    return replace(spec, replay_mode="on").create_replay_cache(workspace, for_rows=True)


def _build_marker_request(prompt: str, column: str) -> Request:
    """Return the request under whose key a column is recorded. It is never sent."""
    return Request(messages=(make_text_message("user", "", (_KEY_PREFIX, prompt, column)),))
