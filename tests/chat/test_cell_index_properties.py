"""Context selection under random notebook edits, compared with a reference model.

In the model, each cell holds its last exchange. The context of a prompt is the exchanges of the cells above it, from
the last reset on. A reset also clears all existing exchanges, which then remain visible only to the cells above it.
"""

import random
import uuid
from dataclasses import dataclass

import pytest

from agsdk_notebook.agent.cells import CURRENT_CELL, CellContext, CellInfo, CellOrder

PROMPT_PREFIX = "%%agent\n"
RESET_SOURCE = "%agent reset"
#: An action is repeated to increase its probability.
ACTIONS = [
    *["insert"] * 5,
    *["run"] * 5,
    *["edit", "delete", "move", "to_python", "to_markdown", "reset", "restart", "rename", "run_all"],
]


@dataclass(eq=False)
class ModelCell:
    id: str
    source: str
    cell_type: str = "code"
    executed_source: str | None = None
    #: The prompt and the answer of the last execution.
    exchange: tuple[str, str] | None = None
    cleared_by: "ModelCell | None" = None

    @property
    def is_prompt(self):
        return self.cell_type == "code" and self.source.startswith(PROMPT_PREFIX)

    @property
    def is_executed_reset(self):
        return self.cell_type == "code" and self.source == self.executed_source == RESET_SOURCE


class NotebookSimulator:
    """Applies each action to both the reference model and a real session, and compares their contexts."""

    def __init__(self, open_session, provider, rng):
        self.open_session = open_session
        self.provider = provider
        self.rng = rng
        self.cells = []
        self.deleted_ids = set()
        self.answers_by_request = {}
        self.notebook_name = "work.ipynb"
        self.start_session()

    def start_session(self):
        self.session = self.open_session(self.notebook_name)
        self.session.workspace.fetch_cell_order = self.fetch_cell_order
        self.execution_ids = {}

    async def fetch_cell_order(self, _):
        cells_by_id = {
            cell.id: CellInfo(cell.cell_type, cell.source, execution_id=self.execution_ids.get(cell.id))
            for cell in self.cells
        }
        return CellOrder(list(cells_by_id), cells_by_id, self.deleted_ids)

    def get_expected_context(self, current_cell):
        """Return the cells whose exchanges the model predicts as the context of `current_cell`."""
        index = self.cells.index(current_cell)
        resets_below = [cell for cell in self.cells[index + 1 :] if cell.is_executed_reset]
        context_cells = []
        for cell in self.cells[:index]:
            if cell.is_executed_reset:
                context_cells = []
            elif cell.is_prompt and cell.exchange and (cell.cleared_by is None or cell.cleared_by in resets_below):
                context_cells.append(cell)
        return context_cells

    async def run_cell(self, cell):
        if cell.cell_type != "code" or not cell.source.startswith("%"):
            return
        cell_context = CellContext(cell.id, source=cell.source)
        token = CURRENT_CELL.set(cell_context)
        self.execution_ids[cell.id] = cell_context.execution_id
        cell.executed_source = cell.source
        cell.exchange = None
        if cell.source == RESET_SOURCE:
            await self.session.current_chat.reset()
            for other_cell in self.cells:
                other_cell.cleared_by = other_cell.cleared_by or cell
        else:
            await self.ask_and_check_context(cell)
        CURRENT_CELL.reset(token)

    async def ask_and_check_context(self, cell):
        context_cells = self.get_expected_context(cell)
        prompt = cell.source.removeprefix(PROMPT_PREFIX)
        expected_texts = (*(text for context_cell in context_cells for text in context_cell.exchange), prompt)
        is_cached = expected_texts in self.answers_by_request
        request_count = len(self.provider.requests)

        answer = (await self.session.current_chat.ask(prompt)).text

        new_requests = [tuple(request.texts) for request in self.provider.requests[request_count:]]
        assert new_requests == ([] if is_cached else [expected_texts])
        assert answer == self.answers_by_request.setdefault(expected_texts, answer)
        assert self.session.current_chat.conversation.turn_count == len(context_cells) + 1
        cell.exchange = (prompt, answer)
        for visible_cell in (*context_cells, cell):
            visible_cell.cleared_by = None

    async def apply_random_action(self, step):
        action = self.rng.choice(ACTIONS) if self.cells else "insert"
        cell = self.rng.choice(self.cells) if self.cells else None
        prompt_source = f"{PROMPT_PREFIX}Q{step}"
        match action:
            case "insert" | "reset":
                cell = ModelCell(uuid.UUID(int=step).hex, prompt_source if action == "insert" else RESET_SOURCE)
                self.cells.insert(self.rng.randint(0, len(self.cells)), cell)
                await self.run_cell(cell)
            case "edit":
                cell.source = prompt_source
                cell.cell_type = "code"
                await self.run_cell(cell)
            case "run":
                await self.run_cell(cell)
            case "run_all":
                for cell in self.cells:
                    await self.run_cell(cell)
            case "delete":
                self.cells.remove(cell)
                self.deleted_ids.add(cell.id)
            case "move":
                new_index = self.rng.randrange(len(self.cells))
                self.cells.remove(cell)
                self.cells.insert(new_index, cell)
            case "to_python":
                cell.source = "x = 1"
            case "to_markdown":
                cell.cell_type = "markdown"
            case "rename":
                self.notebook_name = f"work {step}.ipynb"
                self.session.workspace.history.set_notebook_path(self.notebook_name, is_rename=True)
            case "restart":
                await self.session.close()
                self.start_session()


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.slow
async def test_context_matches_reference_model_after_random_edits(open_session, provider, seed):
    provider.default_reply = lambda request: f"answer {len(provider.requests)}"
    simulator = NotebookSimulator(open_session, provider, random.Random(seed))
    for step in range(120):
        await simulator.apply_random_action(step)
