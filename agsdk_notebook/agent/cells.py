"""The order of a notebook's cells, and the context of the executing cell, which asyncio tasks inherit."""

import contextvars
import functools
import hashlib
import re
import uuid
from collections import defaultdict
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import NamedTuple

from agsdk_notebook import magic_syntax
from agsdk_notebook.messages import Json
from agsdk_notebook.output_buffer import OutputBuffer
from agsdk_notebook.redaction import RedactFunction
from agsdk_notebook.text import to_single_line

#: The `CellInfo.cell_type` of a Markdown cell that `%agent keep` created from a question. Also a notebook metadata key.
KEPT_CELL_TYPE = "kept"
#: The length of the source prefix that identifies a cell. Stored hashes and signatures depend on this value.
_SOURCE_PREFIX_CHARACTERS = 2000
_SIGNATURE_OPTION_PATTERN = re.compile(r"(?<!\S)(?:(?:-c|--chat)[ =]+(\S+)|--(each|over|preview)\b)")


class CellInfo(NamedTuple):
    """The state of one notebook cell."""

    #: The nbformat cell type, or `KEPT_CELL_TYPE`.
    cell_type: str
    #: A prefix of a code cell's source.
    source: str = ""
    has_output: bool = False
    #: The id of the cell's last execution in this kernel.
    execution_id: str | None = None


@dataclass(frozen=True)
class CellOrder:
    """The notebook's cells in document order. Empty without a document, when only the execution order is known."""

    cell_ids: Sequence[str] = ()
    #: Includes cells that were executed but are too new to be in `cell_ids`.
    cells_by_id: Mapping[str, CellInfo] = field(default_factory=dict)
    #: The ids of the cells that are known to be deleted.
    deleted_ids: Set[str] = frozenset()
    #: Why the order may be out of date, if the frontend or the notebook file could not be read.
    stale_reason: str = ""

    def merge_execution_order(self, execution_order: Sequence[str], cell_id: str | None) -> list[str]:
        """Return `cell_ids` merged with the ids in `execution_order` and with `cell_id`.

        An id that is only in `execution_order` is inserted after its predecessor there. If `cell_id` is in neither
        sequence, it is treated as the last element of `execution_order`.
        """
        document_ids = set(self.cell_ids)
        if cell_id and cell_id not in document_ids and cell_id not in execution_order:
            execution_order = [*(execution_order or self.cell_ids), cell_id]
        ids_after: dict[str | None, list[str]] = defaultdict(list)
        anchor_id = None
        for executed_id in execution_order:
            if executed_id in document_ids:
                anchor_id = executed_id
            elif executed_id == cell_id or executed_id not in self.deleted_ids:
                ids_after[anchor_id].append(executed_id)
        merged_ids = ids_after[None]
        for document_id in self.cell_ids:
            merged_ids += (document_id, *ids_after.get(document_id, ()))
        return merged_ids


@dataclass(eq=False)
class CellContext:
    """One execution of one cell."""

    id: str | None = None
    #: Whether a user is available to answer a form.
    is_attended: bool = False
    source: str = ""
    #: The header of the frontend's execute request, which routes the cell's outputs.
    request_header: Json = field(default_factory=dict)
    #: Whether the frontend is JupyterLab or Notebook 7, whose cell ids match those in the notebook file.
    is_jupyter_frontend: bool = False
    #: A copy of the cell's outputs.
    output: OutputBuffer = field(default_factory=lambda: OutputBuffer(max_head_characters=50_000))
    execution_id: str = field(default_factory=lambda: uuid.uuid4().hex)
    is_running: bool = True
    #: The replay cache keys that this execution has used.
    used_cache_keys: set[str] = field(default_factory=set)
    #: The number of cells that this execution has offered to insert.
    insertion_count: int = 0

    def describe(self, redact: RedactFunction) -> str:
        """Return the cell's id and the start of its source, as the subject of an error message."""
        excerpt = f" ({to_single_line(redact(self.source[:1000]), 60)})" if self.source else ""
        return f"Cell {self.id}{excerpt}" if self.id else f"This question{excerpt}"

    @property
    def client_id(self) -> str:
        """The Jupyter session id of the browser tab that executed the cell."""
        return str(self.request_header.get("session", ""))


CURRENT_CELL: contextvars.ContextVar[CellContext | None] = contextvars.ContextVar("cell", default=None)


def hash_source(source: str) -> str:
    """Return a short hash of the first `_SOURCE_PREFIX_CHARACTERS` of `source`."""
    return hashlib.sha256(source[:_SOURCE_PREFIX_CHARACTERS].encode(errors="replace")).hexdigest()[:16]


@functools.lru_cache(maxsize=1024)
def get_invocation_signature(source: str) -> str:
    """Return the agent magics in `source` with their chat names and modes, or its hash if it has none.

    Rewording a magic's prompt keeps the signature, while any edit to a Python cell changes it. The result is stored.
    """
    words = []
    for magic in map(magic_syntax.parse_line, source[:_SOURCE_PREFIX_CHARACTERS].split("\n")):
        if magic and not magic.target and magic.command in ("%%agent", "%agent fix", "%agent reset"):
            options = _SIGNATURE_OPTION_PATTERN.findall(magic.arguments)
            words.append(magic.command)
            words += [chat_name or f"--{option}" for chat_name, option in options]
    return " ".join(words) or hash_source(source)
