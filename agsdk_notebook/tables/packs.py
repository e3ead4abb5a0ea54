"""`--pack`: the rounds in which several rows share a request, and the attribution of a reply's answers to its rows.

A pack is an ordinary task with its own replay key, so an interrupted job builds the same packs and replays them.
A row that is in a batch stays in that batch's pack, even if the job has none of the pack's other rows.
"""

import contextlib
import json
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from agsdk_notebook.compact_json import to_compact_json
from agsdk_notebook.messages import Json, Reply, make_text_message
from agsdk_notebook.providers.structured_output import OutputSchema, ValidatorError
from agsdk_notebook.store.batches import RowLocation
from agsdk_notebook.tables.batches.tracker import PackTask
from agsdk_notebook.tables.cost import PackLayout
from agsdk_notebook.tables.executor import RowTask
from agsdk_notebook.tables.job import TableJob
from agsdk_notebook.tables.row_prompt import PackContent
from agsdk_notebook.tables.task_queue import MAX_CONSECUTIVE_FAILURES
from agsdk_notebook.text import replace_surrogates


class _PackReplySchema(OutputSchema):
    """Accepts every reply, because a row without a valid answer is asked again in its own request."""

    def parse_reply(self, text: str) -> list[Any]:
        """Return the items of "answers" in `text`, or [] if it has no such array."""
        try:
            value = json.loads(self.extract_json(text), object_pairs_hook=_build_object)
        except ValueError:
            return []
        items = value.get("answers") if isinstance(value, dict) else value
        return items if isinstance(items, list) else []


_REPLY_SCHEMA = _PackReplySchema(dict[str, Any])


def _build_object(members: list[tuple[str, Any]]) -> Json:
    """Return a JSON object. If a name is repeated, omit "id", which may belong to another "answer" than the last."""
    json_object = dict(members)
    if len(json_object) < len(members):
        json_object.pop("id", None)
    return json_object


def select_answers(items: Sequence[Any], row_count: int) -> dict[int, Any]:
    """Return the answers in `items` by row index, for the ids from 1 to `row_count` that occur exactly once."""
    items = [item for item in items if isinstance(item, dict) and type(item.get("id")) is int]
    id_counts = Counter(item["id"] for item in items)
    if id_counts[0] and not id_counts[row_count]:  # The ids may be zero-based, which would shift every answer.
        return {}
    return {
        item["id"] - 1: item["answer"]
        for item in items
        if 1 <= item["id"] <= row_count and id_counts[item["id"]] == 1 and "answer" in item
    }


def split_by_vote(tasks: Sequence[RowTask]) -> list[list[RowTask]]:
    """Return the tasks of each vote. Votes for one row would not be independent if they shared a pack."""
    tasks_by_vote: dict[int, list[RowTask]] = {}
    for task in tasks:
        tasks_by_vote.setdefault(task.vote_index, []).append(task)
    return list(tasks_by_vote.values())


def group_tasks(tasks: Sequence[RowTask], layout: PackLayout) -> list[list[RowTask]]:
    """Return the tasks of each request. Their `estimated_tokens` must be set."""
    return [
        [vote_tasks[index] for index in indices]
        for vote_tasks in split_by_vote(tasks)
        for indices in layout.group_rows([task.estimated_tokens for task in vote_tasks])
    ]


class PackRunner:
    """Runs the row tasks of one job in packs."""

    def __init__(self, table_job: TableJob, schema: OutputSchema | None) -> None:
        self._table_job = table_job
        self._schema = schema
        self._deferred_rows = table_job.batch_executor.deferred_rows
        #: The answers that are not recorded under their rows' keys yet.
        self._replies: dict[RowTask, Reply] = {}
        #: For each row of the replies that were read, with or without an answer: its key and the key of its pack.
        self._pack_keys_by_row: dict[str, str] = {}

    async def run_tasks(self, tasks: Sequence[RowTask], layout: PackLayout, *, is_size_confirmed: bool) -> None:
        """Set the `value` or `error` of each task. Raise `AgentError` if the job is stopped, declined or aborted."""
        tasks = await self._table_job.replay_cached(tasks)
        await self._run_uncached(tasks, layout, is_size_confirmed)
        while tasks := [task for task in tasks if task in self._deferred_rows]:
            self._deferred_rows.clear()
            await self._run_uncached(tasks, layout, is_size_confirmed)

    async def _run_uncached(self, tasks: Sequence[RowTask], layout: PackLayout, is_size_confirmed: bool) -> None:
        """Run `tasks` in packs, and then those without an answer as ordinary requests. Some may be deferred."""
        table_job = self._table_job
        locations = table_job.batch_executor.locate_rows(tasks) if table_job.uses_claims else {}
        unclaimed_tasks = [task for task in tasks if task.cache_key not in locations]
        if unclaimed_tasks:
            capabilities = await table_job.client.get_capabilities()
            layout = replace(
                layout, context_window=capabilities.context_window, max_output_tokens=capabilities.max_tokens
            )
        groups = group_tasks(unclaimed_tasks, layout)
        lone_tasks = [group[0] for group in groups if len(group) == 1]
        packs = self._restore_packs(tasks, locations) + self._create_packs(groups)
        await self._run_pack_rounds(packs, lone_tasks, layout, is_size_confirmed)
        skipped_tasks = self._deferred_rows.union(lone_tasks)
        remaining_tasks = [task for task in tasks if task.error and task not in skipped_tasks]
        await table_job.run_requests(remaining_tasks, layout.answer_tokens, is_size_confirmed=True)

    def _restore_packs(self, tasks: Sequence[RowTask], locations: Mapping[str, RowLocation]) -> list[PackTask]:
        """Return a task for each claimed pack that has any of `tasks`."""
        rows_by_pack: dict[tuple[str, int], dict[int, RowTask]] = {}
        for task in tasks:
            location = locations.get(task.cache_key)
            if location and location.row_count > 1:
                rows_by_pack.setdefault((location.request_key, location.row_count), {})[location.row_index] = task
        return [self._create_pack(dict(sorted(rows.items())), size, key) for (key, size), rows in rows_by_pack.items()]

    async def _run_pack_rounds(
        self, packs: list[PackTask], lone_tasks: list[RowTask], layout: PackLayout, is_size_confirmed: bool
    ) -> None:
        """Send `packs`, and the halves of each failed pack in later rounds. Then record the answers."""
        is_first_round = True
        try:
            while packs or lone_tasks:
                answer_tokens = layout.estimate_reply_tokens([len(pack.rows) for pack in packs] + [1] * len(lone_tasks))
                await self._table_job.run_requests(
                    [*packs, *lone_tasks], answer_tokens, is_size_confirmed=is_size_confirmed or not is_first_round
                )
                failed_groups = [pack.rows for pack in packs if pack.error and pack.rows[0] not in self._deferred_rows]
                if not is_first_round and len(failed_groups) == len(packs) >= MAX_CONSECUTIVE_FAILURES:
                    break  # Halving did not help. Ordinary requests abort the job early if every row fails.
                packs = self._create_packs(half for group in failed_groups for half in _split_group(group))
                lone_tasks = []
                is_first_round = False
        finally:
            await self._table_job.complete_tasks(self._replies, self._pack_keys_by_row)
            self._replies.clear()
            self._pack_keys_by_row.clear()

    def _create_packs(self, groups: Iterable[Sequence[RowTask]]) -> list[PackTask]:
        return [self._create_pack(dict(enumerate(group)), len(group)) for group in groups if len(group) > 1]

    def _create_pack(self, rows_by_index: dict[int, RowTask], size: int, claimed_key: str = "") -> PackTask:
        """Return the task of a pack of `size` rows. If a batch has it under `claimed_key`, some rows may be absent."""
        rows = list(rows_by_index.values())
        absent_count = size - len(rows)

        def read_reply(reply: Reply) -> None:
            answers = select_answers(reply.value if isinstance(reply.value, list) else [], size)
            self._table_job.client.shows_schema |= not answers
            row_replies = {}
            for index, task in rows_by_index.items():
                self._pack_keys_by_row[task.cache_key] = pack.cache_key
                if index in answers:
                    with contextlib.suppress(ValueError):
                        row_replies[task] = self._validate_answer(task, answers[index])
            usages = reply.usage.split(len(row_replies) + absent_count)
            for (task, row_reply), usage in zip(row_replies.items(), usages, strict=False):
                self._replies[task] = replace(row_reply, usage=usage)
            pack.row_count = sum(task.row_count for task in row_replies)

        pack = PackTask(
            PackContent(tuple(task.row_json for task in rows)),
            sum(task.row_count for task in rows),
            cache_key=claimed_key,
            schema=_REPLY_SCHEMA,
            vote_index=rows[0].vote_index,
            read_pack_reply=read_reply,
            rows=rows,
            is_read_only=bool(absent_count or (claimed_key and not self._table_job.is_batch)),
        )
        return pack

    def _validate_answer(self, task: RowTask, answer: Any) -> Reply:
        """Return `answer` as the reply to an ordinary request for `task`. Raise `ValueError` if it is invalid."""
        schema = task.schema or self._schema
        if schema is None:
            if not (isinstance(answer, str) and answer.strip()):
                raise ValueError("the answer is not a text")
            return Reply(make_text_message("model", replace_surrogates(answer)))
        value = {"answer": answer} if schema.is_wrapped else answer
        text = replace_surrogates(to_compact_json(value, ensure_ascii=False))
        try:
            return Reply(make_text_message("model", text), value=schema.parse_reply(text))
        except ValueError as error:
            self._table_job.client.shows_schema |= not isinstance(error, ValidatorError)
            raise


def _split_group(group: Sequence[RowTask]) -> tuple[Sequence[RowTask], Sequence[RowTask]]:
    middle_index = len(group) // 2
    return group[:middle_index], group[middle_index:]
