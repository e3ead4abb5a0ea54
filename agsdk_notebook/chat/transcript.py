"""A chat's list of turns, the subset that is in the context, and their persistence."""

import time

from agsdk_notebook.agent.cells import KEPT_CELL_TYPE, CellContext, CellOrder, get_invocation_signature, hash_source
from agsdk_notebook.chat.cell_index import ROOT_CELL_ID, CellTurnIndex, ContextSelection
from agsdk_notebook.messages import Json
from agsdk_notebook.store.history import (
    HistoryRepository,
    StoredConversation,
    find_cell_turns_in_any_notebook,
    load_cell_turns,
    save_cell_turns,
)
from agsdk_notebook.text import pluralize
from agsdk_notebook.turn import Turn

MAX_TRIGGER_TURNS_IN_CONTEXT = 3
MAX_RETAINED_TRIGGER_TURNS = 50


class Transcript:
    def __init__(self, history: HistoryRepository | None, chat_name: str) -> None:
        """Create an empty transcript. If `history` is None, the conversation is not saved for later kernels."""
        self.history = history
        self.chat_name = chat_name
        self.turns: list[Turn] = []
        #: The last turn's context, followed by that turn even if it is running. Other turns are out of the context.
        self.current_turns: list[Turn] = []
        #: How many turns at the start of `turns` were billed to another chat or in an earlier kernel.
        self.inherited_count = 0
        self._cell_index = CellTurnIndex()
        #: The cells that have been looked up in the store. None until this notebook's entries are loaded.
        self._queried_cell_ids: set[str] | None = None

    @property
    def context_turns(self) -> list[Turn]:
        return [turn for turn in self.current_turns if turn.has_ended]

    @property
    def billed_turns(self) -> list[Turn]:
        return self.turns[self.inherited_count :]

    def upsert_turn(self, turn: Turn) -> None:
        """Replace the turn that has the id of `turn`, or else append `turn`."""
        for index, existing_turn in enumerate(self.turns):
            if existing_turn.id == turn.id:
                self.turns[index] = turn
                return
        self.turns.append(turn)

    def get_turns_above(self, cell: CellContext, cell_order: CellOrder, *, replaces_cell_turns: bool) -> list[Turn]:
        """Return the ended turns that would be the context for a new turn of `cell`."""
        self._load_cell_index(cell_order)
        selection, _ = self._cell_index.select_context(cell, cell_order, replaces_cell_turns=replaces_cell_turns)
        return [turn for turn in self._resolve_turn_ids(selection.above_turn_ids) if turn.has_ended]

    def add_cell_turn(
        self, turn: Turn, cell: CellContext, cell_order: CellOrder, *, replaces_cell_turns: bool
    ) -> list[Turn]:
        """Index and number `turn`, add notes on how the context changed, and return the turns of its context."""
        self._load_cell_index(cell_order)
        selection = self._cell_index.add_turn(turn.id, cell, cell_order, replaces_cell_turns=replaces_cell_turns)
        context_turns = self._resolve_turn_ids(selection.above_turn_ids)
        known_turns = set(self.turns)
        restored_turns = [earlier for earlier in context_turns if earlier not in known_turns]
        self.turns[self.inherited_count : self.inherited_count] = restored_turns
        self.inherited_count += len(restored_turns)
        used_numbers = {known.number or 0 for known in known_turns}
        for added_turn in [*restored_turns, turn]:
            if added_turn.number is None or added_turn.number in used_numbers:
                added_turn.number = max(used_numbers, default=0) + 1
            used_numbers.add(added_turn.number)
        can_append = "%agent fix" not in get_invocation_signature(cell.source)
        turn.notes += _describe_context_changes(
            turn, self.current_turns, context_turns, selection, len(restored_turns), can_append=can_append
        )
        if cell_order.stale_reason:
            turn.add_note(f"{cell_order.stale_reason} The context may be out of date.")
        self.current_turns = [*context_turns, turn]
        return context_turns

    def undo(self, turn: Turn) -> None:
        self.current_turns.remove(turn)
        self._cell_index.remove_turns(turn.id)

    def prune_trigger_turns(self, trigger_name: str) -> None:
        """Bound the context and the memory that the turns of `trigger_name` use.

        The context keeps the latest turn, and the last `MAX_TRIGGER_TURNS_IN_CONTEXT` that have messages.
        Any other turn older than the last `MAX_RETAINED_TRIGGER_TURNS` is dropped, and only its usage is kept.
        """
        trigger_turns = [
            turn for turn in self.billed_turns if turn.origin == trigger_name and turn.has_ended and turn.number
        ]
        turns_with_messages = [turn for turn in trigger_turns if turn.messages]
        kept_turns = turns_with_messages[-MAX_TRIGGER_TURNS_IN_CONTEXT:] + trigger_turns[-1:]
        self.current_turns = [turn for turn in self.current_turns if turn not in trigger_turns or turn in kept_turns]
        self._cell_index.remove_turns(*(turn.id for turn in trigger_turns if turn not in kept_turns))
        for expired_turn in trigger_turns[:-MAX_RETAINED_TRIGGER_TURNS]:
            if expired_turn in kept_turns:
                continue
            self.turns.remove(expired_turn)
            # One unnumbered turn per trigger accumulates the usage of its dropped turns.
            aggregate_turn = next(
                (turn for turn in self.billed_turns if turn.origin == trigger_name and not turn.number), None
            )
            if aggregate_turn is None:
                aggregate_turn = Turn(
                    "",
                    expired_turn.model,
                    trigger_name,
                    expired_turn.chat_name,
                    is_in_conversation=False,
                    status="done",
                    started_at=expired_turn.started_at,
                )
                self.turns.insert(self.inherited_count, aggregate_turn)
            aggregate_turn.usage += expired_turn.usage

    def reset(self, cell: CellContext, cell_order: CellOrder) -> None:
        self._load_cell_index(cell_order)
        self._cell_index.reset(cell, cell_order)
        self.current_turns = []

    def replace_turns(self, turns: list[Turn], current_turns: list[Turn], inherited_count: int) -> None:
        """Load another conversation's turns. This chat's billed turns leave the context, but still count as usage."""
        self._load_cell_index(CellOrder())
        new_ids = {turn.id for turn in turns}
        displaced_turns = [turn for turn in self.billed_turns if turn.id not in new_ids]
        self.turns = turns + displaced_turns
        self.current_turns = list(current_turns)
        self.inherited_count = inherited_count
        self._cell_index.replace_turns([(turn.id, turn.cell_id) for turn in current_turns])

    def save(self, conversation_id: str, settings: Json) -> None:
        """Queue writes of the conversation and of the dirty cell entries."""
        history = self.history
        if history is None:
            return
        if self.turns:
            conversation = StoredConversation(
                id=conversation_id,
                chat_name=self.chat_name,
                updated_at=time.time(),
                turn_ids=[turn.id for turn in self.turns],
                current_turn_ids=[turn.id for turn in self.current_turns],
                inherited_count=self.inherited_count,
                settings=settings,
            )
            history.save_conversation(conversation)
        if history.notebook_key:
            for cell_id in self._cell_index.dirty_cell_ids - {ROOT_CELL_ID}:
                entry = self._cell_index.turns_by_cell[cell_id]
                save_cell_turns(history.store, history.notebook_key, self.chat_name, cell_id, entry)
        self._cell_index.dirty_cell_ids.clear()

    def _resolve_turn_ids(self, turn_ids: list[str]) -> list[Turn]:
        """Return the turns with `turn_ids`, from memory or else from the store. Unknown ids are skipped."""
        turns_by_id = {turn.id: turn for turn in self.turns}
        if self.history and (missing_ids := [turn_id for turn_id in turn_ids if turn_id not in turns_by_id]):
            turns_by_id |= {turn.id: turn for turn in self.history.load_turns(missing_ids)}
        return [turns_by_id[turn_id] for turn_id in turn_ids if turn_id in turns_by_id]

    def _load_cell_index(self, cell_order: CellOrder) -> None:
        """Load the cell entries that earlier kernels stored, including those of a copied or renamed notebook."""
        history = self.history
        if history is None or not history.notebook_key:
            return
        turns_by_cell = self._cell_index.turns_by_cell
        if self._queried_cell_ids is None:
            # Entries in memory override stored ones.
            turns_by_cell |= load_cell_turns(history.store, history.notebook_key, self.chat_name) | turns_by_cell
            self._queried_cell_ids = set()
        if new_cell_ids := set(cell_order.cell_ids) - turns_by_cell.keys() - self._queried_cell_ids:
            self._queried_cell_ids |= new_cell_ids
            for cell_id, entry in find_cell_turns_in_any_notebook(history.store, self.chat_name, new_cell_ids):
                cell_info = cell_order.cells_by_id[cell_id]
                # The id alone is no proof: unrelated notebooks share ids such as "1", and a copy of a template
                # has the ids of the original but displays none of its answers.
                if cell_info.cell_type == KEPT_CELL_TYPE or (
                    cell_info.has_output and entry.source_digest == hash_source(cell_info.source)
                ):
                    turns_by_cell[cell_id] = entry


def _describe_context_changes(
    turn: Turn,
    old_context: list[Turn],
    new_context: list[Turn],
    selection: ContextSelection,
    restored_count: int,
    *,
    can_append: bool,
) -> list[str]:
    """Return footer notes on how `new_context` differs from `old_context`, and on any turns that it lacks."""
    new_turns = set(new_context)
    dropped_turns = [old for old in old_context if old not in new_turns]
    replaced_turns = [
        old for old in dropped_turns if old.id in selection.replaced_turn_ids and old.cell_id == turn.cell_id
    ]
    later_count = sum(
        old not in replaced_turns and (old.id in selection.below_turn_ids or old.id in selection.replaced_turn_ids)
        for old in dropped_turns
    )
    notes = []
    if later_count:
        prefix = "Replaced this cell's answer. " if replaced_turns else ""
        if later_count == 1:
            notes.append(f"{prefix}1 later turn is out of the context until you rerun it.")
        else:
            notes.append(f"{prefix}{later_count:,} later turns are out of the context until you rerun them.")
    elif can_append and replaced_turns and all(old.prompt != turn.prompt for old in replaced_turns):
        notes.append("Replaced this cell's previous turn. To add a turn instead, use `--append` or `append=True`.")
    if removed_count := len(dropped_turns) - len(replaced_turns) - later_count:
        notes.append(
            f"Removed {pluralize(removed_count, 'turn')} from the context: "
            "a cell above was deleted or changed, or resets the chat."
        )
    if added_count := len(new_turns - set(old_context)):
        source = ", from an earlier kernel" if restored_count else ""
        notes.append(f"Added {pluralize(added_count, 'turn')} of the cells above to the context{source}.")
    elif new_context != [old for old in old_context if old in new_turns]:
        notes.append("Reordered the context to match the cells above.")
    if selection.missing_turn_count:
        notes.append(
            f"The context is missing {pluralize(selection.missing_turn_count, 'cell')} above "
            "that this kernel has not run. Use Run All."
        )
    return notes
