"""The `cell` event source, which fires when a slow or failed cell ends."""

import math
import re
from typing import Any

from agsdk_notebook.errors import AgentError, InputError
from agsdk_notebook.messages import Json
from agsdk_notebook.template import Placeholder
from agsdk_notebook.text import format_code_block, format_duration, truncate
from agsdk_notebook.triggers.sources.base import REDACTION_NOTES, EventSink, EventSource
from agsdk_notebook.triggers.sources.schedule import parse_interval_seconds
from agsdk_notebook.turn import Omission
from agsdk_notebook.values.omissions import OMISSIONS_KEY

_SAMPLE_CELL = {"code": "model.fit(data)", "output": "epoch 1\nepoch 2", "error": None, "seconds": 600}
#: A frame in the output of `format_traceback`.
_FRAME_PATTERN = re.compile(r"^  in \S+, line \d+: .*\n", re.MULTILINE)
_MAX_EXCEPTION_CHARACTERS = 500


class CellSource(EventSource):
    """Fires for a cell that ran for at least `longer_than` and, with `failed`, also raised an exception."""

    kind = "cell"
    placeholder_names = ("cell",)

    def __init__(self, longer_than: str | float | None, *, failed: bool) -> None:
        self._longer_than = "1m" if longer_than is None and not failed else longer_than
        self._min_seconds = parse_interval_seconds(self._longer_than) if self._longer_than else 0
        self._requires_failure = failed
        self._trigger: EventSink | None = None

    @property
    def description(self) -> str:
        conditions = []
        if self._requires_failure:
            conditions.append("failed")
        if self._longer_than:
            conditions.append(f"longer than {self._longer_than}")
        return " and ".join(conditions)

    def supports_placeholder(self, placeholder: Placeholder) -> bool:
        return not placeholder.path or placeholder.path[0] in _SAMPLE_CELL

    def create_test_event(self, data: Any) -> Json:
        overrides = data.get("cell", data) if isinstance(data, dict) else {}
        if not isinstance(overrides, dict):
            raise InputError(f"--data (data=): cell must be an object with fields such as code, got {overrides!r}.")
        cell: Json = _SAMPLE_CELL | overrides
        if not (isinstance(cell["seconds"], int | float) and math.isfinite(cell["seconds"])):
            raise InputError(f"--data (data=): seconds must be a number, got {cell['seconds']!r}.")
        return {"cell": cell}

    def summarize_event(self, event: Json) -> str:
        """Return the cell's duration and, if it raised, the exception without its frames."""
        cell = event["cell"]
        duration = format_duration(cell["seconds"])
        if not cell["error"]:
            return f"The cell finished after {duration}."
        exception = truncate(_FRAME_PATTERN.split(str(cell["error"]))[-1], _MAX_EXCEPTION_CHARACTERS)
        return f"The cell raised an exception after {duration}:\n\n{format_code_block(exception)}"

    async def open(self, trigger: EventSink) -> None:
        if trigger.workspace.on_cell_end is None:
            raise InputError("A cell trigger needs IPython. Define it in a notebook.")

    async def start(self, trigger: EventSink) -> None:
        assert trigger.workspace.on_cell_end is not None
        self._trigger = trigger
        trigger.workspace.on_cell_end.append(self._on_cell_end)

    async def close(self) -> None:
        if self._trigger and self._trigger.workspace.on_cell_end:
            self._trigger.workspace.on_cell_end.remove(self._on_cell_end)

    def _on_cell_end(self, cell: Json, has_failed: bool, redaction_notes: list[str], omissions: list[Omission]) -> None:
        """Queue an event if `cell` matches. The write is synchronous, so it is on disk before the next cell starts."""
        assert self._trigger
        if cell["seconds"] >= self._min_seconds and (has_failed or not self._requires_failure):
            event: Json = {"cell": cell}
            if redaction_notes:
                event[REDACTION_NOTES] = redaction_notes
            if omissions:
                event[OMISSIONS_KEY] = [omission.to_json() for omission in omissions]
            try:
                self._trigger.inbox.enqueue(event)
            except AgentError as error:
                self._trigger.report_error(str(error))
