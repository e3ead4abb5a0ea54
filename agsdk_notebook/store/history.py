"""Storage of a notebook's history: turns, conversations, attachments, and the index from cells to turns."""

import functools
import json
import sqlite3
import time
import uuid
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace

from agsdk_notebook.messages import Json, Media, Message, make_text_message
from agsdk_notebook.store import serialization
from agsdk_notebook.store.database import Store
from agsdk_notebook.store.turn_usage import TurnUsage, read_turn_usages
from agsdk_notebook.turn import Turn

#: Above this total, the least recently used attachments are evicted. They are only copies of the user's data.
MAX_STORED_ATTACHMENT_BYTES = 256 * 2**20
_EVICT_ATTACHMENTS = """DELETE FROM attachments WHERE digest IN (SELECT digest FROM (
    SELECT digest, sum(length(data)) OVER (ORDER BY used DESC, digest) AS with_newer FROM attachments
) WHERE with_newer > ?)"""
#: An attachment that was written more recently than this is not written again to update its `used` column.
_ATTACHMENT_REFRESH_SECONDS = 3600
_DELETE_TURNS = """DELETE FROM turns WHERE id IN (SELECT value FROM json_each(?)) RETURNING rowid, id, notebook,
    json_set(data, '$.prompt', '', '$.steps', json('[]'), '$.summary', NULL, '$.in_context', json('false'))"""
_KERNEL_ENDED_ERROR = "The kernel ended during this turn."


@dataclass
class CellTurns:
    """One cell's turns in one chat, and the state of the cell when it ran them."""

    turn_ids: list[str] = field(default_factory=list)
    #: See `get_invocation_signature` and `hash_source`. If these are None, any code in the cell matches.
    invocation_signature: str | None = None
    source_digest: str | None = None
    execution_id: str | None = None
    #: True if the cell reset the chat before these turns.
    is_reset: bool = False
    #: The cell that reset the chat after these turns.
    cleared_by_cell_id: str | None = None


@dataclass(frozen=True)
class StoredConversation:
    """A chat's saved state, which `Session.resume` restores."""

    id: str
    chat_name: str
    updated_at: float
    turn_ids: list[str]
    #: The last turn's context, followed by that turn.
    current_turn_ids: list[str]
    #: How many turns at the start of `turn_ids` were billed to another chat.
    inherited_count: int
    settings: Json


class HistoryRepository:
    """Reads and writes the turns and conversations of the notebook at `notebook_path`."""

    def __init__(self, store: Store, notebook_path: str) -> None:
        self.store = store
        self.notebook_path = notebook_path

    @functools.cached_property
    def notebook_key(self) -> str:
        """The notebook's key in the store, which survives a rename. Empty if there is no notebook."""
        return self.notebook_path and resolve_notebook_key(self.store, self.notebook_path)

    def set_notebook_path(self, path: str, *, is_rename: bool) -> None:
        """Switch to `path`. With `is_rename` the history moves along; otherwise `path` is a different notebook."""
        if is_rename and self.notebook_path:
            set_notebook_key(self.store, path, self.notebook_key)
        else:
            vars(self).pop("notebook_key", None)  # Invalidate the cached property.
        self.notebook_path = path

    def save_turn(self, turn: Turn) -> None:
        """Queue a write of `turn`, with a snapshot of its messages unless its prompt and text reproduce them."""
        if turn.chat_name is None:  # A trigger's `--fresh` run has its text only in the `runs` table, which is pruned.
            turn = replace(turn, prompt="", steps=[], messages=[], number=None)
        store = self.store
        if turn.messages and turn.messages != _build_plain_messages(turn):
            messages = [serialization.encode_message(message, self._write_attachment) for message in turn.messages]
            snapshot = store.dumps(messages)
            store.defer_write(("snapshot", turn.id), "REPLACE INTO snapshots VALUES (?, ?)", turn.id, snapshot)
        else:
            store.defer_write(("snapshot", turn.id), "DELETE FROM snapshots WHERE key = ?", turn.id)
        data = store.dumps(serialization.encode_turn(turn) | {"in_context": bool(turn.messages)})
        upsert = "INSERT INTO turns VALUES (?1, ?2, ?3, ?1) ON CONFLICT (id) DO UPDATE SET data = ?3"
        store.defer_write(("turn", turn.id), upsert, turn.id, self.notebook_key, data)

    def save_conversation(self, conversation: StoredConversation) -> None:
        data = {
            "turns": conversation.turn_ids,
            "shown": conversation.current_turn_ids,
            "inherited": conversation.inherited_count,
            "settings": json.loads(self.store.dumps(conversation.settings)),  # `dumps` redacts them.
        }
        row = (conversation.id, self.notebook_key, conversation.chat_name, conversation.updated_at, json.dumps(data))
        self.store.defer_write(
            ("conversation", conversation.id), "REPLACE INTO conversations VALUES (?, ?, ?, ?, ?)", *row
        )

    def list_conversations(self) -> list[StoredConversation]:
        """Return this notebook's conversations, newest first."""
        self.store.flush()
        rows = self.store.query("SELECT * FROM conversations WHERE notebook = ? ORDER BY updated", self.notebook_key)
        conversations = []
        for row in reversed(rows):
            data = self.store.loads(row["data"])
            conversation = StoredConversation(
                id=row["id"],
                chat_name=row["name"],
                updated_at=row["updated"],
                turn_ids=data["turns"],
                current_turn_ids=data["shown"],
                inherited_count=data["inherited"],
                settings=data["settings"],
            )
            conversations.append(conversation)
        return conversations

    def load_turns(self, turn_ids: list[str]) -> list[Turn]:
        """Return the stored turns among `turn_ids`, in that order."""
        rows = self.store.query(
            """SELECT turns.data, snapshots.data FROM json_each(?) AS listed JOIN turns ON turns.id = listed.value
            LEFT JOIN snapshots ON snapshots.key = turns.snapshot ORDER BY listed.key""",
            json.dumps(turn_ids),
        )
        read_media = functools.cache(self._read_attachment)  # Turns that attach the same file share its bytes.
        turns = []
        for data, snapshot in rows:
            fields = self.store.loads(data)
            turn = serialization.decode_turn(fields)
            _mark_stopped_if_unfinished(turn)
            if snapshot:
                messages = self.store.loads(snapshot)
                turn.messages = [serialization.decode_message(message, read_media) for message in messages]
            elif fields["in_context"]:
                turn.messages = _build_plain_messages(turn)
            turns.append(turn)
        return turns

    def load_prompt_previews(self, turn_ids: list[str]) -> list[str]:
        """Return the first 400 characters of the prompt of each numbered turn among `turn_ids`."""
        rows = self.store.query(
            """SELECT substr(json_extract(data, '$.prompt'), 1, 400) FROM json_each(?) AS listed
            JOIN turns ON turns.id = listed.value WHERE json_extract(data, '$.number') ORDER BY listed.key""",
            json.dumps(turn_ids),
        )
        return [row[0] for row in rows]

    def iterate_turn_usages(self, running_turns: Collection[Turn] = ()) -> Iterator[Turn | TurnUsage]:
        """Yield the usage of all of this notebook's turns. `running_turns` replace their stored copies."""
        self.store.flush()
        running_by_id = {turn.id: turn for turn in running_turns}
        with self.store.lock_connection() as connection:
            for turn in read_turn_usages(connection, self.notebook_key):
                yield running_by_id.get(turn.id, turn)

    def _write_attachment(self, media: Media) -> str:
        """Queue a write of `media` unless it was stored recently, and return its digest."""
        store = self.store
        now = time.time()
        cutoff = now - _ATTACHMENT_REFRESH_SECONDS
        if not store.query("SELECT 1 FROM attachments WHERE digest = ? AND used > ?", media.digest, cutoff):
            store.defer_write(
                ("attachment", media.digest), "REPLACE INTO attachments VALUES (?, ?, ?)", media.digest, now, media.data
            )
            store.defer_write("trim", _EVICT_ATTACHMENTS, MAX_STORED_ATTACHMENT_BYTES)
        return media.digest

    def _read_attachment(self, digest: str) -> bytes | None:
        rows = self.store.query("SELECT data FROM attachments WHERE digest = ?", digest)
        return bytes(rows[0]["data"]) if rows else None


def delete_turn_contents(connection: sqlite3.Connection, turn_ids: Iterable[str]) -> None:
    """Delete the prompt, steps and snapshot of each of `turn_ids`, and keep its usage."""
    listed_ids = (json.dumps(list(turn_ids)),)
    connection.execute("DELETE FROM snapshots WHERE key IN (SELECT value FROM json_each(?))", listed_ids)
    # An UPDATE would shrink the rows in place and free no page, so they are deleted together and inserted again.
    rows = connection.execute(_DELETE_TURNS, listed_ids).fetchall()
    connection.executemany("INSERT INTO turns (rowid, id, notebook, data) VALUES (?, ?, ?, ?)", rows)


def _mark_stopped_if_unfinished(turn: Turn) -> None:
    """Mark a loaded turn as stopped if its kernel ended before the turn did."""
    if turn.has_ended:
        return
    turn.status = "stopped"
    turn.error = _KERNEL_ENDED_ERROR
    for step in turn.steps:
        if not step.has_ended:
            step.status = "CANCELED"
            step.error = _KERNEL_ENDED_ERROR


def _build_plain_messages(turn: Turn) -> list[Message]:
    """Build messages from the prompt and text of `turn`.

    Most turns have exactly these messages. For the others, these are the fallback once the snapshot is cleared.
    """
    # "(no answer)" is part of replay keys: do not reword.
    return [make_text_message("user", turn.prompt), make_text_message("model", turn.text or "(no answer)")]


# The `cells` table


def encode_cell_turns(cell_turns: CellTurns) -> Json:
    """Serialize `cell_turns` for the `data` column of the `cells` table."""
    return {
        "turns": cell_turns.turn_ids,
        "form": cell_turns.invocation_signature,
        "digest": cell_turns.source_digest,
        "execution": cell_turns.execution_id,
        "resets": cell_turns.is_reset,
        "cleared_by": cell_turns.cleared_by_cell_id,
    }


def decode_cell_turns(data: Json) -> CellTurns:
    """Deserialize a row of the `cells` table. A row migrated from format 2 has only `turns` and `form`."""
    return CellTurns(
        turn_ids=data["turns"],
        invocation_signature=data["form"],
        source_digest=data.get("digest"),
        execution_id=data.get("execution"),
        is_reset=data.get("resets", False),
        cleared_by_cell_id=data.get("cleared_by"),
    )


def load_cell_turns(store: Store, notebook_key: str, chat_name: str) -> dict[str, CellTurns]:
    """Return the entries of one chat in one notebook, by cell id."""
    store.flush()
    rows = store.query("SELECT cell, data FROM cells WHERE notebook = ? AND chat = ?", notebook_key, chat_name)
    return {cell_id: decode_cell_turns(store.loads(data)) for cell_id, data in rows}


def find_cell_turns_in_any_notebook(
    store: Store, chat_name: str, cell_ids: Iterable[str]
) -> list[tuple[str, CellTurns]]:
    """Return the `(cell_id, entry)` pairs for `cell_ids` from all notebooks, oldest first."""
    sql = "SELECT cell, data FROM cells WHERE cell IN (SELECT value FROM json_each(?)) AND chat = ? ORDER BY rowid"
    rows = store.query(sql, json.dumps(list(cell_ids)), chat_name)
    return [(cell_id, decode_cell_turns(store.loads(data))) for cell_id, data in rows]


def save_cell_turns(store: Store, notebook_key: str, chat_name: str, cell_id: str, cell_turns: CellTurns) -> None:
    primary_key = (notebook_key, chat_name, cell_id)
    data = json.dumps(encode_cell_turns(cell_turns))
    store.defer_write(("cell", *primary_key), "REPLACE INTO cells VALUES (?, ?, ?, ?)", *primary_key, data)


# The `notebooks` table


def resolve_notebook_key(store: Store, path: str) -> str:
    """Return the key of the notebook at `path`, which is normally the first path that the notebook had."""
    store.flush()
    rows = store.query("SELECT path, key FROM notebooks WHERE ?1 IN (path, key)", path)
    if existing_key := next((row["key"] for row in rows if row["path"] == path), None):
        return str(existing_key)
    if not rows:
        return path
    key = f"{path} {uuid.uuid4().hex[:8]}"  # `path` is taken: it is the key of a notebook that was renamed.
    set_notebook_key(store, path, key)
    return key


def set_notebook_key(store: Store, path: str, key: str) -> None:
    store.defer_write(("notebook", key), "REPLACE INTO notebooks VALUES (?, ?)", path, key)
