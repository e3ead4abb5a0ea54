"""`--each`: a job that sends one independent request per row, and returns the answers as a DataFrame."""

import functools
import itertools
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from agsdk_notebook.agent.context_window import format_message_preview
from agsdk_notebook.agent.run import MeteredRun
from agsdk_notebook.agent.turn_spec import TurnSpec
from agsdk_notebook.agent.workspace import Workspace
from agsdk_notebook.errors import InputError, ModelError
from agsdk_notebook.providers import prices
from agsdk_notebook.table_options import MapOptions
from agsdk_notebook.tables import row_files, rows, truth_columns, votes
from agsdk_notebook.tables.cost import (
    SUGGESTED_PACK_SIZE,
    CostEstimate,
    PackLayout,
    estimate_answer_tokens,
    get_requests_per_row,
)
from agsdk_notebook.tables.evaluation.ground_truth import GroundTruth, sample_positions
from agsdk_notebook.tables.executor import RowTask, estimate_task_tokens, select_uncached
from agsdk_notebook.tables.frame_job import FrameJob
from agsdk_notebook.tables.job import TableJob
from agsdk_notebook.tables.packs import PackRunner, split_by_vote
from agsdk_notebook.tables.progress import JobProgress
from agsdk_notebook.tables.result_frame import ResultColumns, unwrap_model
from agsdk_notebook.tables.row_agent import TOOL_CALLS_COLUMN, RowAgent
from agsdk_notebook.tables.row_prompt import PackContent, RowRequestFactory
from agsdk_notebook.tables.row_values import RowValues, get_files, split_attachments
from agsdk_notebook.text import truncate
from agsdk_notebook.turn import Turn
from agsdk_notebook.values import media
from agsdk_notebook.values.describe import ValueDescription

_MAX_FILE_PREVIEW_CHARACTERS = 4000
_PACK_ATTACHMENT_MESSAGE = "--pack (pack=) sends rows as text, but these rows have a file or an image. Remove --pack."


class MapJob(FrameJob):
    """A validated `--each` job. Nothing is sent until `start`.

    `table` may be the `Path` of a directory or a glob. `prompt` is the template for each row, and
    `spec.prompt` holds the content that all rows share. The constructor raises `InputError` for an
    invalid option, table or template.
    """

    flag = "--each"
    request_factory: RowRequestFactory

    def __init__(
        self,
        spec: TurnSpec,
        workspace: Workspace,
        table: object,
        prompt: str,
        variables: Mapping[str, Any],
        options: MapOptions,
        row_agent: RowAgent | None = None,
    ) -> None:
        if spec.schema:
            spec = replace(spec, schema=spec.schema.with_conversion(unwrap_model))
        super().__init__(spec, workspace, prompt, options)
        limit = options.get("limit")
        sample = options.get("sample")
        truth = options.get("truth")
        self.has_explicit_row_count = bool(limit or sample)
        shared_attachments, row_attachments = split_attachments(options.get("attach", ()))
        if isinstance(table, Path):
            table = row_files.list_files(table)
            row_attachments = list(dict.fromkeys(["{{row}}", *row_attachments]))
        pack_size = options.get("pack")
        self._is_packed = bool(pack_size)
        self._has_row_attachments = bool(row_attachments)
        if self._is_packed and row_attachments:
            raise InputError(_PACK_ATTACHMENT_MESSAGE)
        index = rows.get_index(table, "--each")
        self._columns = ResultColumns(spec.schema)
        self._row_agent = row_agent
        if row_agent:
            self._columns.reserve_name(TOOL_CALLS_COLUMN, "--tool")
        self._has_votes = bool(options.get("votes"))
        self.vote_count = options.get("votes") or 1
        if self._has_votes:
            self._columns.reserve_name(votes.AGREEMENT_COLUMN, "--votes")
            votes.check_independent_sampling(spec.model)
        self._ground_truth = None if truth is None else GroundTruth(truth, table, self._columns.names, variables)
        if self._ground_truth:
            self._columns.check_scorable(self._ground_truth.field)
            self._truth_columns = self._ground_truth.table_columns
        else:
            self._truth_columns = truth_columns.load_truth_columns(spec, workspace, prompt, table)
        redactor = workspace.credentials.get_redactor()
        self.request_factory = RowRequestFactory(
            spec, table, prompt, variables, redactor, self._truth_columns, row_attachments, is_packed=self._is_packed
        )
        self.omissions = self.request_factory.omissions
        if self._ground_truth:
            attached = (
                media.load_media_file(item) if isinstance(item, str | Path) else item for item in shared_attachments
            )
            self._ground_truth.check_not_leaked([*self.request_factory.shared_values, *attached])
        self._positions = (
            sample_positions(len(index), sample, self._ground_truth) if sample else list(range(len(index)))
        )
        self._index = index[self._positions] if sample else index
        if self.has_explicit_row_count:
            table = rows.select_rows(table, self._positions[:limit])
        #: By position, the rows that share an earlier row's task but have their own validation context.
        self._own_tasks: dict[int, RowTask] = {}
        tasks_by_row = self._create_tasks(table)
        distinct_tasks = [task for task in dict.fromkeys(tasks_by_row) if task.content]
        self.row_count = len(tasks_by_row)
        self.invalid_row_count = self.row_count - sum(task.row_count for task in distinct_tasks)
        if tasks_by_row and not distinct_tasks:
            raise InputError(tasks_by_row[0].error)
        #: For each vote, the task of each row.
        self._tasks_by_vote = [tasks_by_row]
        for vote_index in range(1, self.vote_count):
            copies = {task: replace(task, vote_index=vote_index) for task in distinct_tasks}
            self._tasks_by_vote.append([copies.get(task, task) for task in tasks_by_row])
        all_tasks = itertools.chain.from_iterable(zip(*self._tasks_by_vote, strict=True))
        #: The distinct tasks that have a request to send. A row's votes are adjacent, so Stop leaves complete rows.
        self.tasks = [task for task in dict.fromkeys(all_tasks) if task.content]
        self._layout = self._create_layout(pack_size) if pack_size else None
        if row_agent:
            self.limits = replace(self.limits, has_batch_option=False)
        elif not (self._is_packed or self._has_row_attachments):
            suggested_layout = self._create_layout(min(SUGGESTED_PACK_SIZE, len(distinct_tasks)))
            self.limits = replace(self.limits, suggested_layout=suggested_layout)

    def _create_layout(self, pack_size: int) -> PackLayout:
        model = self.spec.model
        empty_pack_tokens, empty_row_tokens = self.request_factory.estimate_empty_tokens()
        return PackLayout(
            max_row_count=pack_size,
            empty_pack_tokens=empty_pack_tokens,
            empty_row_tokens=empty_row_tokens,
            answer_tokens=estimate_answer_tokens(self.spec.schema),
            context_window=model.context_window or prices.get_context_window(model),
            max_output_tokens=model.max_tokens,
        )

    def _create_tasks(self, table: object) -> list[RowTask]:
        """Return the task of each row. Rows with equal values share a task."""
        tasks_by_values: dict[object, RowTask] = {}
        tasks_by_row = []
        factory = self.request_factory
        for position, row in enumerate(factory.reader.iter_rows(table)):
            values = factory.read_row_values(row)
            schema = None if isinstance(values, str) else factory.bind_schema(row, values)
            if task := tasks_by_values.get(values):
                task.row_count += 1
                if schema and schema.has_context_validators:
                    self._own_tasks[position] = replace(task, row_count=1, schema=schema)
            elif isinstance(values, str):
                task = tasks_by_values[values] = RowTask(None, error=values)
            else:
                file_bytes = sum(file.byte_count for file in get_files(values))
                task = tasks_by_values[values] = RowTask(values, schema=schema, file_bytes=file_bytes)
                self._has_row_attachments |= _has_media(values)
                if self._is_packed and self._has_row_attachments:
                    raise InputError(_PACK_ATTACHMENT_MESSAGE)
                if self._is_packed:
                    task.row_json = factory.serialize_row(row, values)
            tasks_by_row.append(task)
        return tasks_by_row

    @property
    def notes(self) -> list[str]:
        return self.request_factory.notes

    async def prepare_run(self, run: MeteredRun) -> None:
        if self._row_agent:
            await self._row_agent.add_budgets(run)

    async def run(self, table_job: TableJob, progress: JobProgress) -> None:
        await truth_columns.save_truth_columns(self.spec, self.workspace, self.prompt, self._truth_columns)
        run_requests = functools.partial(
            table_job.run_requests,
            answer_tokens=estimate_answer_tokens(self.spec.schema),
            is_size_confirmed=self.has_explicit_row_count,
            row_runner=self._row_agent,
        )
        try:
            if self._layout:
                runner = PackRunner(table_job, self.spec.schema)
                await runner.run_tasks(self.tasks, self._layout, is_size_confirmed=self.has_explicit_row_count)
            else:
                await run_requests(self.tasks)
        finally:
            replaced_tasks = self._validate_shared_answers()
        for shared_task in replaced_tasks.values():
            progress.retract_result(is_failure=bool(shared_task.error))
        if replaced_tasks:
            await run_requests(list(replaced_tasks))
        if self.row_count and progress.failed_count == progress.total_count:
            raise ModelError(f"Every row failed. {self.tasks[0].error}")

    def _validate_shared_answers(self) -> dict[RowTask, RowTask]:
        """Validate each shared answer for the rows that have their own validation context.

        Return a new task for each such row that has no valid answer, with the shared task that it replaces.
        """
        replaced_tasks = {}
        for vote_index, tasks in enumerate(self._tasks_by_vote):
            for position, own_task in self._own_tasks.items():
                shared_task = tasks[position]
                try:  # A task without an answer has no text, which is invalid too.
                    assert own_task.schema
                    tasks[position] = replace(shared_task, value=own_task.schema.parse_reply(shared_task.reply_text))
                except ValueError:
                    tasks[position] = replace(own_task, vote_index=vote_index)
                    replaced_tasks[tasks[position]] = shared_task
        return replaced_tasks

    async def build_preview(self) -> str:
        return self.preview()

    def preview(self) -> str:
        """Return the cost estimate, the first requests and the system prompt, without sending anything."""
        factory = self.request_factory
        replay_cache = self.spec.create_replay_cache(self.workspace, for_rows=True)
        uncached_tasks = list(select_uncached(self.tasks, factory, replay_cache))
        prompt_token_counts = [task.estimated_tokens for task in uncached_tasks] * get_requests_per_row(self.spec)
        answer_tokens = estimate_answer_tokens(self.spec.schema)
        first_votes = self.tasks[:: self.vote_count]
        shown_tasks = first_votes[:3]
        if self._layout:
            prompt_token_counts, answer_tokens = self._layout.estimate_requests(
                [task.estimated_tokens for task in tasks] for tasks in split_by_vote(uncached_tasks)
            )
            shown_tasks = self._create_first_pack(first_votes, self._layout) or shown_tasks
        estimate = CostEstimate(self.spec.model, self.row_count, prompt_token_counts, answer_tokens, self.limits)
        is_pack = bool(shown_tasks) and isinstance(shown_tasks[0].content, PackContent)
        sections = [
            f"Nothing was sent. {estimate}",
            *map(self._format_request_preview, shown_tasks),
            factory.format_instructions(is_pack=is_pack),
        ]
        if self._row_agent:
            sections.append(self._row_agent.format_preview())
        return factory.redact_preview("\n\n".join(sections))

    def _create_first_pack(self, tasks: list[RowTask], layout: PackLayout) -> list[RowTask]:
        """Return the task of the first pack as a list, which is empty if the first rows are sent separately."""
        factory = self.request_factory
        tasks = tasks[: layout.max_row_count]
        groups = layout.group_rows(
            [estimate_task_tokens(factory, task, factory.build_cache_request(task.content)) for task in tasks]
        )
        contents = (PackContent(tuple(tasks[index].row_json for index in group)) for group in groups[:1])
        return [RowTask(content) for content in contents if len(content.row_jsons) > 1]

    def _format_request_preview(self, task: RowTask) -> str:
        try:
            preview = format_message_preview(self.request_factory.build_request(task.content).messages[0])
        except InputError as error:
            return f"--- a row that would fail ---\n{error}"
        if task.file_bytes and len(preview) > _MAX_FILE_PREVIEW_CHARACTERS:
            return f"{truncate(preview, _MAX_FILE_PREVIEW_CHARACTERS)}\n(The request has the whole file.)"
        return preview

    def build_frame(self, turn: Turn, progress: JobProgress) -> pd.DataFrame:
        """Return the answers so far, with the schema and the score in `attrs`."""
        vote_summary = votes.VoteSummary(self._columns, self._tasks_by_vote) if self._has_votes else None
        tasks = vote_summary.selected_tasks if vote_summary else self._tasks_by_vote[0]
        skipped_count = len(self._index) - self.row_count
        tasks = tasks + [RowTask(None, error="Not asked: past --limit.")] * skipped_count
        frame = self._columns.build_frame([task.value for task in tasks], [task.error for task in tasks], self._index)
        if vote_summary:
            agreements = pd.Series(vote_summary.agreements + [None] * skipped_count, index=self._index, dtype="Float64")
            frame.insert(len(frame.columns) - 1, votes.AGREEMENT_COLUMN, agreements)
            frame.attrs["votes"] = vote_summary.to_json()
            turn.row_progress = (int(frame["error"].isna().sum()), self.row_count)
            if progress.answered_count:
                vote_summary.add_notes(turn)
        if self._row_agent:
            counts = [sum(task.tool_call_count for task in row) for row in zip(*self._tasks_by_vote, strict=True)]
            frame.insert(len(frame.columns) - 1, TOOL_CALLS_COLUMN, counts + [0] * skipped_count)
            self._row_agent.report_calls(turn)
        frame.attrs["schema"] = self.spec.schema.json_schema if self.spec.schema else None
        if self._ground_truth:
            asked_positions = self._positions[: self.row_count]
            frame.attrs["score"] = self._ground_truth.score_answers(frame, asked_positions, progress.cost_per_row)
        return frame


def _has_media(values: RowValues) -> bool:
    return any(isinstance(value, ValueDescription) and value.attachments for value in values)
