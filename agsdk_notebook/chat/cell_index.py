"""The index from cells to their turns, which selects a new turn's context: the turns of the cells above it."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from agsdk_notebook.agent.cells import (
    KEPT_CELL_TYPE,
    CellContext,
    CellInfo,
    CellOrder,
    get_invocation_signature,
    hash_source,
)
from agsdk_notebook.store.history import CellTurns

#: A virtual cell above all others. It owns the turns that come from no cell.
ROOT_CELL_ID = ""


@dataclass
class ContextSelection:
    """The ids of a chat's turns, grouped by their position relative to a new turn."""

    above_turn_ids: list[str] = field(default_factory=list)
    #: The turns of the same cell that the new turn replaces.
    replaced_turn_ids: list[str] = field(default_factory=list)
    below_turn_ids: set[str] = field(default_factory=set)
    #: The number of cells above that display an answer for which the chat has no turn.
    missing_turn_count: int = 0


class CellTurnIndex:
    def __init__(self) -> None:
        self.turns_by_cell: dict[str, CellTurns] = {}
        #: Cell ids from the top to the cell of the last turn. It orders the cells that are not in the document.
        self.execution_order: list[str] = []
        #: The cells whose entries have changed since they were stored.
        self.dirty_cell_ids: set[str] = set()

    def select_context(
        self, cell: CellContext, cell_order: CellOrder, *, replaces_cell_turns: bool
    ) -> tuple[ContextSelection, str]:
        """Return the context for a new turn of `cell`, and the id of the cell that would own the turn."""
        entry = self.turns_by_cell.get(cell.id or ROOT_CELL_ID, CellTurns())
        appends = not replaces_cell_turns or entry.execution_id == cell.execution_id
        has_position = cell.id in cell_order.cell_ids or not (appends and cell.id in self.execution_order[:-1])
        if not (cell.id and has_position):
            return self._select_after_last_turn(cell_order)

        cell_ids = cell_order.merge_execution_order(self.execution_order, cell.id)
        index = cell_ids.index(cell.id)
        cells_below = self._filter_valid_cells(cell_ids[index + 1 :], cell_order)
        cells_above = self._filter_valid_cells([ROOT_CELL_ID, *cell_ids[:index]], cell_order)
        is_stale_reset = entry.is_reset and entry.execution_id != cell.execution_id
        if (
            appends
            and cell.id in self.turns_by_cell
            and not is_stale_reset
            and cell.id in (*cell_order.cell_ids, *self.execution_order)
        ):
            cells_above.append(cell.id)

        resets_below = {cell_id for cell_id in cells_below if self.turns_by_cell[cell_id].is_reset}
        above_turn_ids = self._collect_turn_ids(cells_above, resets_below)
        unindexed_cells = (
            cell_order.cells_by_id.get(cell_id) for cell_id in cell_ids[:index] if cell_id not in self.turns_by_cell
        )
        selection = ContextSelection(
            above_turn_ids,
            replaced_turn_ids=[turn_id for turn_id in entry.turn_ids if turn_id not in above_turn_ids],
            below_turn_ids={turn_id for cell_id in cells_below for turn_id in self.turns_by_cell[cell_id].turn_ids},
            missing_turn_count=sum(_has_saved_answer(cell_info, cell) for cell_info in unindexed_cells if cell_info),
        )
        return selection, cell.id

    def add_turn(
        self, turn_id: str, cell: CellContext, cell_order: CellOrder, *, replaces_cell_turns: bool
    ) -> ContextSelection:
        """Index a new turn of `cell`, and return its context."""
        selection, owner_id = self.select_context(cell, cell_order, replaces_cell_turns=replaces_cell_turns)
        context_ids = set(selection.above_turn_ids)
        for cell_id, entry in self.turns_by_cell.items():
            if entry.cleared_by_cell_id is not None and not context_ids.isdisjoint(entry.turn_ids):
                # These turns are in the context again, so only the position of the reset cell matters from now on.
                self._edit_entry(cell_id).cleared_by_cell_id = None
        entry = self._edit_entry(owner_id)
        entry.turn_ids = [*(earlier_id for earlier_id in entry.turn_ids if earlier_id in context_ids), turn_id]
        entry.cleared_by_cell_id = None
        if owner_id == cell.id:
            is_reset = entry.is_reset and entry.execution_id == cell.execution_id
            self._record_execution(cell, cell_order, is_reset=is_reset)
        return selection

    def reset(self, cell: CellContext, cell_order: CellOrder) -> None:
        """Mark all existing turns as cleared by `cell`. They can then be context only for the cells above it."""
        for cell_id, entry in self.turns_by_cell.items():
            if entry.turn_ids and entry.cleared_by_cell_id is None:
                self._edit_entry(cell_id).cleared_by_cell_id = cell.id or ROOT_CELL_ID
        if cell.id:
            self._edit_entry(cell.id).turn_ids = []
            self._record_execution(cell, cell_order, is_reset=True)
        else:
            self.execution_order = []

    def remove_turns(self, *turn_ids: str) -> None:
        removed_ids = set(turn_ids)
        for cell_id, entry in self.turns_by_cell.items():
            if not removed_ids.isdisjoint(entry.turn_ids):
                self._edit_entry(cell_id).turn_ids = [
                    turn_id for turn_id in entry.turn_ids if turn_id not in removed_ids
                ]

    def replace_turns(self, turns: Sequence[tuple[str, str | None]]) -> None:
        """Rebuild the index from another conversation's `(turn_id, cell_id)` pairs."""
        self.dirty_cell_ids |= self.turns_by_cell.keys()
        self.turns_by_cell = {cell_id: CellTurns() for cell_id in self.turns_by_cell}
        self.execution_order = []
        owner_id = ROOT_CELL_ID
        for turn_id, cell_id in turns:
            if cell_id and cell_id not in self.execution_order:
                owner_id = cell_id
                self.execution_order.append(cell_id)
            self._edit_entry(owner_id).turn_ids.append(turn_id)

    def _select_after_last_turn(self, cell_order: CellOrder) -> tuple[ContextSelection, str]:
        """Return the context and the owner for a turn that has no position in the notebook."""
        existing_ids = (cell_id for cell_id in self.execution_order if cell_id not in cell_order.deleted_ids)
        valid_ids = self._filter_valid_cells([ROOT_CELL_ID, *existing_ids], cell_order)
        owner_id = next(
            (cell_id for cell_id in reversed(valid_ids) if self.turns_by_cell[cell_id].cleared_by_cell_id is None),
            ROOT_CELL_ID,
        )
        return ContextSelection(self._collect_turn_ids(valid_ids, set())), owner_id

    def _record_execution(self, cell: CellContext, cell_order: CellOrder, *, is_reset: bool) -> None:
        """Update the entry of `cell`, and make `execution_order` end at it."""
        assert cell.id
        entry = self.turns_by_cell[cell.id]
        entry.invocation_signature = get_invocation_signature(cell.source)
        entry.source_digest = hash_source(cell.source)
        entry.execution_id = cell.execution_id
        entry.is_reset = is_reset
        entry.cleared_by_cell_id = None
        cell_ids = cell_order.merge_execution_order(self.execution_order, cell.id)
        self.execution_order = cell_ids[: cell_ids.index(cell.id) + 1]

    def _edit_entry(self, cell_id: str) -> CellTurns:
        """Return the entry of `cell_id`, creating it if needed, and mark it dirty."""
        self.dirty_cell_ids.add(cell_id)
        return self.turns_by_cell.setdefault(cell_id, CellTurns())

    def _filter_valid_cells(self, cell_ids: Sequence[str], cell_order: CellOrder) -> list[str]:
        return [
            cell_id
            for cell_id in cell_ids
            if cell_id in self.turns_by_cell
            and _is_entry_valid(self.turns_by_cell[cell_id], cell_order.cells_by_id.get(cell_id))
        ]

    def _collect_turn_ids(self, cell_ids: Sequence[str], resets_below: set[str]) -> list[str]:
        """Return the turn ids of `cell_ids` since the last reset among them.

        Cleared turns are included only if the cell that cleared them is in `resets_below`.
        """
        turn_ids: list[str] = []
        for cell_id in cell_ids:
            entry = self.turns_by_cell[cell_id]
            if entry.is_reset:
                turn_ids = []
            if entry.cleared_by_cell_id is None or entry.cleared_by_cell_id in resets_below:
                turn_ids += entry.turn_ids
        return turn_ids


def _is_entry_valid(entry: CellTurns, cell_info: CellInfo | None) -> bool:
    """Return True if the cell still has the invocation that `entry` recorded, and still displays that answer."""
    if cell_info is None or cell_info.cell_type == KEPT_CELL_TYPE:
        return True
    if cell_info.cell_type != "code":
        return False
    return entry.invocation_signature is None or (
        get_invocation_signature(cell_info.source) == entry.invocation_signature
        and cell_info.execution_id in (None, entry.execution_id)
    )


def _has_saved_answer(cell_info: CellInfo, current_cell: CellContext) -> bool:
    """Return True if the cell has the invocation of `current_cell` and an output from an earlier kernel."""
    return (
        cell_info.has_output
        and cell_info.execution_id is None
        and get_invocation_signature(cell_info.source) == get_invocation_signature(current_cell.source)
    )
