"""What `--match`, `--dedupe` and `--rank` share: each request has a criterion and a numbered list of whole rows."""

import abc
from collections.abc import Container, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import pandas as pd

from agsdk_notebook.agent.context_window import DEFAULT_WINDOW_TOKENS, format_message_preview
from agsdk_notebook.agent.turn_spec import TurnSpec
from agsdk_notebook.agent.workspace import Workspace
from agsdk_notebook.errors import InputError
from agsdk_notebook.messages import CACHE_BREAKPOINT_TAG, Message, Part, Request, Text
from agsdk_notebook.providers import prices, tokens
from agsdk_notebook.providers.replay.cache import ReplayCache
from agsdk_notebook.providers.structured_output import OutputSchema
from agsdk_notebook.redaction import redact_preview
from agsdk_notebook.table_options import JobOptions
from agsdk_notebook.tables import rows
from agsdk_notebook.tables.cost import CostEstimate
from agsdk_notebook.tables.executor import RowTask
from agsdk_notebook.tables.frame_job import FrameJob
from agsdk_notebook.tables.item_lines import format_item_line, format_item_lines
from agsdk_notebook.tables.job import TableJob
from agsdk_notebook.tables.progress import JobProgress
from agsdk_notebook.template import Template
from agsdk_notebook.values.prompt import compose_prompt, describe_whole_references

#: The rest of the context window is for the answer, and for a retry after an invalid one.
_MAX_WINDOW_FRACTION = 0.75
_ROWS_VALUE_NAME = "listed rows"


class RowList(NamedTuple):
    """The content of one request, as serialized rows."""

    items: tuple[str, ...]
    #: The row to be matched, or "" for a list to rank.
    subject: str = ""


class ListJob(FrameJob):
    """A job whose `prompt` is a criterion. It is also the `RequestFactory` for its `RowList`s."""

    #: The system prompt, which explains the task. It is not part of the replay key.
    preamble: str
    #: Its validators get the length of the list as `info.context["item_count"]`.
    schema: OutputSchema
    answer_tokens: int
    row_value_names: Container[str] = (_ROWS_VALUE_NAME,)
    #: The rows whose layout depends on the context window, if any. The window is recorded under their key.
    _window_dependent_rows: Sequence[str] = ()

    def __init__(
        self, spec: TurnSpec, workspace: Workspace, prompt: str, variables: Mapping[str, Any], options: JobOptions
    ) -> None:
        super().__init__(replace(spec, schema=self.schema, enable_prompt_cache=False), workspace, prompt, options)
        self.limits = replace(self.limits, has_limit_option=False)
        self.request_factory = self
        self._redactor = workspace.credentials.get_redactor()
        self._notes = list(spec.prompt.notes)
        template = Template(prompt)
        template.reject_malformed(variables, ["row"])
        if any(placeholder.name == "row" for placeholder in template.placeholders):
            raise InputError(
                f"{self.flag} sends whole rows after the criterion, so remove {{{{row}}}} from it. "
                "To send fewer columns, pass only those."
            )
        descriptions = describe_whole_references(template.placeholders, variables, self._redactor)
        self._shared_values = [placeholder.resolve(variables) for placeholder in descriptions]
        criterion = compose_prompt(template, descriptions, f"{self.flag} needs a criterion. Write it as the prompt.")
        self.omissions = criterion.omissions
        self._redactor(prompt)  # The client redacts each request. This call only adds the note about it.
        self._criterion_parts: tuple[Part, ...] = (
            *criterion.attachments,
            Text("The criterion:\n", ("criterion",)),
            *criterion.texts,
        )
        self._base_request = replace(
            self.spec.build_request([]), preamble=self.preamble, omitted_schema_text=self.schema.instruction.text
        )

    @property
    def notes(self) -> list[str]:
        return list(dict.fromkeys([*self._notes, *self._redactor.notes]))

    def build_cache_request(self, content: RowList) -> Request:
        """Return the request without the schema's instruction, which would otherwise be hashed."""
        heading = "The row to match:" if content.subject else "The rows:"
        # All requests share the text up to here. Claude ignores the breakpoint if that is too short to cache.
        parts = [Text(f"\n\n{heading}\n", ("rows",), provider_data={CACHE_BREAKPOINT_TAG: {}})]
        if content.subject:
            parts.append(Text(format_item_line(content.subject), value_name=_ROWS_VALUE_NAME))
            parts.append(Text("\n\nThe candidates:\n", ("candidates",)))
        parts.append(Text(format_item_lines(content.items), value_name=_ROWS_VALUE_NAME))
        return self._base_request.with_messages((Message("user", (*self._criterion_parts, *parts)),))

    def build_request(self, content: RowList) -> Request:
        return replace(self.build_cache_request(content), appendix=self.schema.instruction.text, omitted_schema_text="")

    async def run(self, table_job: TableJob, progress: JobProgress) -> None:
        """Call `_run_tasks` with the context window of the first run, so that a replay builds the same lists."""
        replay_cache = table_job.replay_cache
        context_window = self._find_context_window(replay_cache)
        if context_window or not self._window_dependent_rows:
            await self._run_tasks(table_job, progress, context_window or DEFAULT_WINDOW_TOKENS)
            return
        context_window = (await table_job.client.get_capabilities()).context_window or DEFAULT_WINDOW_TOKENS
        await self._run_tasks(table_job, progress, context_window)
        table_job.record_context_window(self._build_window_request(), context_window)

    async def build_preview(self) -> str:
        model = self.spec.model
        replay_cache = self.spec.create_replay_cache(self.workspace, for_rows=True)
        context_window = self._find_context_window(replay_cache) or model.context_window
        prompt_token_counts, sections = await self._preview_tasks(
            replay_cache, context_window or prices.get_context_window(model) or DEFAULT_WINDOW_TOKENS
        )
        estimate = CostEstimate(model, self.row_count, prompt_token_counts, self.answer_tokens, self.limits)
        system_prompt = self.build_request(RowList(())).system_prompt
        text = "\n\n".join([f"Nothing was sent. {estimate}", *sections, f"--- system ---\n{system_prompt}"])
        return redact_preview(text, self._redactor, self._notes)

    @abc.abstractmethod
    async def _run_tasks(self, table_job: TableJob, progress: JobProgress, context_window: int) -> None:
        """Create and run the job's tasks."""

    @abc.abstractmethod
    async def _preview_tasks(
        self, replay_cache: ReplayCache | None, context_window: int
    ) -> tuple[list[int], list[str]]:
        """Return the prompt tokens of each request that has no record, and the sections that show the first ones."""

    def _serialize_table(self, table: Any, excluded_columns: Sequence[str] = ()) -> list[str]:
        """Return each row as redacted JSON without its index label, or as "" if all its values are missing."""
        rows.check_unique_columns(table)
        if rows.get_index_levels(table, include_unnamed=True):
            self._notes.append("The index only labels the result, and was not sent. To send it, copy it to a column.")
        row_jsons = []
        for row in rows.iter_rows(table):
            if excluded_columns:
                row = {name: value for name, value in row.items() if name not in excluded_columns}
            row_jsons.append("" if rows.is_blank(row) else rows.serialize_row(row, self._redactor))
        return row_jsons

    def _reject_empty_rows(self, row_jsons: list[str]) -> None:
        """Raise `InputError` if there are rows, and all are empty."""
        if row_jsons and not any(row_jsons):
            raise InputError(f"{self.flag} got a table whose rows are all empty. Check the columns that you selected.")

    def _check_labels(self, table: Any, description: str = "the table") -> "pd.Index[Any]":
        """Return the index of `table`. Raise `InputError` unless each row has its own label."""
        index = rows.get_index(table, self.flag)
        labels = index.to_flat_index()
        if len(invalid_labels := labels[labels.duplicated() | labels.isna()]):
            raise InputError(
                f"The result of {self.flag} refers to the index of {description}, but its label "
                f"{invalid_labels.tolist()[0]!r} is duplicated or missing. Call reset_index(drop=True) on it."
            )
        return index

    def _create_task(self, content: RowList, row_count: int) -> RowTask:
        item_count = len(content.items)
        return RowTask(content, row_count, schema=self.schema.with_context(lambda: {"item_count": item_count}))

    def _get_available_tokens(self, context_window: int) -> int:
        """Return the tokens that remain for the rows of one request."""
        empty_request = self.build_request(RowList(()))
        return int(context_window * _MAX_WINDOW_FRACTION) - tokens.estimate_request_tokens(empty_request)

    def _format_request(self, task: RowTask) -> str:
        return format_message_preview(self.build_request(task.content).messages[0])

    def _build_window_request(self) -> Request:
        return self.build_cache_request(RowList(tuple(self._window_dependent_rows)))

    def _find_context_window(self, replay_cache: ReplayCache | None) -> int | None:
        if not (replay_cache and self._window_dependent_rows):
            return None
        return replay_cache.find_context_window(self._build_window_request())


def estimate_line_tokens(row_json: str) -> int:
    return tokens.estimate_text_tokens(format_item_line(row_json, 1)) + 1
