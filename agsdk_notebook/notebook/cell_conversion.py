"""Conversion of an `%%agent` cell to plain cells, from the turn record in its footer's metadata.

The keys and values of the turn record and of the output metadata are stored in notebooks and must not change.
"""

import itertools
import re
import uuid
from collections.abc import Iterator, Sequence

from agsdk_notebook import magic_syntax, markdown
from agsdk_notebook.agent.cells import KEPT_CELL_TYPE, hash_source
from agsdk_notebook.agent.tool_registry import BUILTIN_TOOL_NAMES
from agsdk_notebook.errors import InputError
from agsdk_notebook.messages import Json
from agsdk_notebook.redaction import RedactFunction, redact_nested
from agsdk_notebook.text import format_reply_markdown
from agsdk_notebook.turn import Step, Turn
from agsdk_notebook.values.cell_outputs import join_lines
from agsdk_notebook.values.notebook_cells import METADATA_KEY, NotebookCell

_TURN_ATTRIBUTE_PATTERN = "thoughts|tool_calls|usage|status|error|value|steps|model|prompt|seconds"
_READ_ONLY_TOOLS = BUILTIN_TOOL_NAMES - {"create_file", "edit_file", "run_command", "run_workflow", "generate_image"}


def build_turn_record(turn: Turn, cell_source: str, redact: RedactFunction) -> Json:
    """Build the redacted record of `turn` that `convert_to_plain_cells` reads. `cell_source` is the asking cell's."""
    steps = [
        _build_step_record(step)
        for step in turn.steps
        if step.source == "MODEL" and not (step.is_denied or step.is_rejected)
    ]
    record: Json = {"status": turn.status, "rows": not turn.is_in_conversation, "question": _hash_prompt(cell_source)}
    if turn.tool_calls:  # Without tool calls, the answer's text/plain output already holds every step.
        record["steps"] = list(filter(None, steps))
    if turn.output_variable:
        record |= {"variable": turn.output_variable, "assignment": turn.assignment_code}
    code = "\n".join(filter(None, [turn.assignment_code, *(step.get("code") for step in steps if step)]))
    redacted_record: Json = redact_nested(record, redact)
    if redact(code) != code:
        redacted_record["secret"] = True
    return redacted_record


def _hash_prompt(cell_source: str) -> str:
    """Hash the body of an `%%agent` cell, ignoring its options and differences in whitespace."""
    magic = magic_syntax.parse_agent_cell(cell_source)
    return hash_source(" ".join(magic.body.split()) if magic else "")


def _build_step_record(step: Step) -> Json | None:
    """Return the record of `step`, or None to omit it. `"code": None` marks a side effect with no Python equivalent."""
    if not step.tool:
        return {"text": step.content} if step.content.strip() else None
    output = step.output
    succeeded = step.status == "DONE"
    if output is None:
        return {"tool": step.tool, "code": None} if succeeded and step.tool not in _READ_ONLY_TOOLS else None
    record: Json = {"tool": step.tool, "code": output.equivalent_code, "succeeded": succeeded}
    return record | ({"displayed": len(output.outputs)} if output.is_rich else {"outputs": output.outputs})


def to_display_data(output: Json) -> Json:
    """Convert a tool call's output to `display_data`, which can be updated. `_from_display_data` is the inverse."""
    agsdk_metadata = {"part": "call", "was": output.get("name") or output["output_type"]}
    data = output.get("data") or {"text/plain": output["text"].removesuffix("\n")}
    metadata = output.get("metadata", {}) | {METADATA_KEY: agsdk_metadata}
    return {"output_type": "display_data", "data": data, "metadata": metadata}


def _from_display_data(output: Json) -> Json:
    metadata = dict(output["metadata"])
    original_type = metadata.pop(METADATA_KEY)["was"]
    if original_type in ("stdout", "stderr"):
        return {"output_type": "stream", "name": original_type, "text": join_lines(output["data"]["text/plain"]) + "\n"}
    original = {"output_type": original_type, "data": output["data"], "metadata": metadata}
    if original_type == "execute_result":
        original["execution_count"] = None
    return original


def convert_to_plain_cells(cell: NotebookCell, cells_below: Sequence[NotebookCell]) -> list[Json]:
    """Return the Markdown and code cells that are equivalent to the turn in `cell`.

    Raises:
        InputError: Plain cells cannot reproduce the turn. The message is a clause, to which the caller
            prefixes the cell's description.
    """
    output_metadata = [output.get("metadata", {}).get(METADATA_KEY, {}) for output in cell.outputs]
    record = next((metadata["turn"] for metadata in reversed(output_metadata) if "turn" in metadata), None)
    _check_convertible(record, cell, cells_below)
    assert record
    parts = [(metadata.get("part"), output) for metadata, output in zip(output_metadata, cell.outputs, strict=True)]
    call_outputs = (_from_display_data(output) for part, output in parts if part == "call")
    answer_steps = [{"text": join_lines(output["data"]["text/plain"])} for part, output in parts if part == "answer"]
    magic = magic_syntax.parse_agent_cell(cell.source)
    quoted_prompt = "".join(f"> {line}\n" for line in magic.body.strip().splitlines()) if magic else ""
    paragraphs = [quoted_prompt.rstrip()]
    cells: list[Json] = []
    for step in record.get("steps", answer_steps):
        if "text" in step:
            paragraphs.append(markdown.to_cell_source(format_reply_markdown(step["text"])))
            continue
        outputs = step.get("outputs") or list(itertools.islice(call_outputs, step.get("displayed", 0)))
        if step["code"]:
            cells += _create_markdown_cells(paragraphs)
            cells.append(create_code_cell(step["code"], outputs if step["succeeded"] else []))
            paragraphs = []
    cells += _create_markdown_cells(paragraphs)
    if record.get("variable"):
        cells.append(create_code_cell(record["assignment"], []))
    if cells and cells[0]["cell_type"] == "markdown" and cell.id:
        # The first cell inherits the id, so that the turn stays in the chat's context.
        cells[0] |= {"id": cell.id, "metadata": {METADATA_KEY: {KEPT_CELL_TYPE: True}}}
    return cells


def _check_convertible(record: Json | None, cell: NotebookCell, cells_below: Sequence[NotebookCell]) -> None:
    """Raise `InputError` if plain cells cannot reproduce the turn that `record` describes."""
    if record is None:
        raise InputError("its outputs have no record of a turn. Run it: a cached answer is replayed at no cost.")
    if record["rows"]:
        raise InputError("the notebook does not store a table job's results. Save them to a file, and read that file.")
    if record["status"] != "done":
        raise InputError(f"its turn {'failed' if record['status'] == 'failed' else 'was stopped'}. Run it again.")
    if record["question"] != _hash_prompt(cell.source):
        raise InputError("its question has changed since it was answered. Run it, or restore the original question.")
    if record.get("secret"):
        raise InputError("its code contains a secret, which was redacted. Write that step yourself.")
    for step in record.get("steps", ()):
        if step.get("code", "") is None:
            raise InputError(f"it called {step['tool']}, which has no plain code equivalent. Write that step yourself.")
    variable = record.get("variable")
    if not variable:
        return
    if record["assignment"] is None:
        raise InputError(f"the value of {variable} cannot be written as code. Save it to a file, and remove -o.")
    if "--schema" in cell.source:
        return
    for later_cell in cells_below:
        match = re.search(rf"\b{variable}\.(?:{_TURN_ATTRIBUTE_PATTERN})\b", later_cell.source)
        if match and later_cell.cell_type == "code" and not later_cell.has_only_agent_magics:
            raise InputError(
                f"cell {later_cell.number} uses {match[0]}, but only {variable}.text can be written as code. "
                f"Remove {match[0]} from that cell."
            )


def create_code_cell(source: str, outputs: list[Json]) -> Json:
    return {
        "id": str(uuid.uuid4()),
        "cell_type": "code",
        "source": source,
        "metadata": {},
        "outputs": outputs,
        "execution_count": None,
    }


def _create_markdown_cells(paragraphs: list[str]) -> Iterator[Json]:
    """Yield one Markdown cell that joins `paragraphs`, or no cell if they are all empty."""
    if source := "\n\n".join(filter(None, paragraphs)):
        yield {"id": str(uuid.uuid4()), "cell_type": "markdown", "source": source, "metadata": {}}
