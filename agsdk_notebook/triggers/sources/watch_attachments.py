"""The value of a watch trigger's `{{files}}` placeholder: the contents of the changed files.

The model reads the section texts, which include the InputError messages, and they are hashed into replay keys:
do not reword them.
"""

from collections.abc import Sequence
from pathlib import Path

from agsdk_notebook.errors import InputError
from agsdk_notebook.messages import MAX_MEDIA_BYTES, Json, Media
from agsdk_notebook.redaction import Redactor
from agsdk_notebook.text import pluralize, replace_surrogates, to_single_line
from agsdk_notebook.turn import Omission
from agsdk_notebook.values.describe import ValueDescription
from agsdk_notebook.values.files import describe_file

MAX_ATTACHED_FILES = 20
MAX_ATTACHED_CHARACTERS = 100_000


def describe_files(changes: Sequence[Json], redactor: Redactor) -> ValueDescription:
    """Return one section per changed file. A file that cannot be sent is listed with the reason.

    A change with an "offset" is read from that byte. Raise `InputError` if every change is of an unreadable file.
    """
    sections = []
    errors = []
    notes: list[str] = []
    omissions: list[Omission] = []
    attachments: list[Media] = []
    included_changes = changes[:MAX_ATTACHED_FILES]
    for change in included_changes:
        path = Path(change.get("path", ""))
        change_type = change.get("kind", "modified")
        try:
            if change_type == "deleted":
                description = ValueDescription("no longer there")
            else:
                max_characters = MAX_ATTACHED_CHARACTERS // len(included_changes)
                description = describe_file(
                    path, redactor, max_characters=max_characters, offset=change.get("offset", 0)
                )
            if sum(len(attachment.data) for attachment in (*attachments, *description.attachments)) > MAX_MEDIA_BYTES:
                raise InputError("there is no room for it beside the other attachments")
        except InputError as error:
            reason = replace_surrogates(to_single_line(redactor(str(error)), 300))
            errors.append(reason)
            omission = Omission(replace_surrogates(path.name), 1, "file", reason.removesuffix("."))
            description = ValueDescription(f"not sent: {reason}", omissions=(omission,))
        notes += description.notes
        omissions += description.omissions
        attachments += description.attachments
        text = description.text or ("It is attached." if description.attachments else "")
        sections.append(f"--- {path}, {change_type} ({description.title}) ---\n{text}".strip())
    if errors and len(errors) == len(included_changes):
        raise InputError(f"No file of this event could be read, so no request was sent. {' '.join(errors)}")
    if omitted_count := len(changes) - len(included_changes):
        sections.append(f"--- {pluralize(omitted_count, 'more file')}, not sent ---")
        omissions.append(Omission("files", omitted_count, "file", f"the limit is {MAX_ATTACHED_FILES}", len(changes)))
    return ValueDescription(
        pluralize(len(changes), "file"),
        replace_surrogates(redactor("\n\n".join(sections))),
        tuple(attachments),
        omissions=tuple(omissions),
        notes=tuple(notes),
    )
