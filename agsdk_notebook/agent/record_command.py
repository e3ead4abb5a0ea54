"""`%agent record`: selecting, creating and pruning a workspace's record file."""

from pathlib import Path

from agsdk_notebook.agent.workspace import Workspace
from agsdk_notebook.errors import InputError
from agsdk_notebook.providers.replay import cache
from agsdk_notebook.store.record_file import RecordFile
from agsdk_notebook.text import expand_user_path, pluralize


def select_record_file(workspace: Workspace, file: str | Path | None, *, prune: bool, has_cell_turns: bool) -> str:
    """Do the work of `Session.record`. `has_cell_turns` is True if a cell has already received an answer."""
    replay_mode = cache.get_replay_mode(workspace.credentials)
    if file == "off" or replay_mode == "off":
        workspace.record_file = None
        reason = ", as AGSDK_REPLAY is off" if replay_mode == "off" else ""
        return f"No record file is in use{reason}."
    record_file = workspace.record_file
    if file:
        path = expand_user_path(file).absolute()
        if record_file is None or record_file.path != path:
            record_file = RecordFile(path, workspace.store, lambda: workspace.notebook_path)
    if record_file is None:
        raise InputError("Name the file: `%agent record answers.jsonl` or `session().record('answers.jsonl')`.")
    record_file.refresh()
    notes = []
    if prune:
        deleted_count, protected_count = record_file.prune(workspace.get_unfinished_cell_ids())
        notes.append(f"Dropped {pluralize(deleted_count, 'unused line')}.")
        if protected_count:
            notes.append(f"Kept {pluralize(protected_count, 'line')} of cells that have not run here, or failed.")
    if replay_mode != "only" and not record_file.path.exists() and record_file.create():
        notes.append("Commit it with .gitattributes, which now lets branches merge it.")
    if has_cell_turns and record_file is not workspace.record_file:
        notes.append("To add the answers so far, put this line above the first question and Run All.")
    workspace.record_file = record_file
    # In a cell that also has Python, `read_notebook` reads this output, so rewording it invalidates cached answers.
    summary = f"Answers are kept in {record_file.path.name}: {pluralize(record_file.line_count, 'line')}."
    return " ".join([summary, *notes])
