"""`TableJob`: the replay, confirmation, cost limit and Stop that every table operator shares."""

import asyncio
import contextlib
import hashlib
import time
from collections.abc import AsyncIterator, Mapping, Sequence

from agsdk_notebook.agent.confirmation import ConfirmationBudget
from agsdk_notebook.agent.run import MeteredRun
from agsdk_notebook.agent.turn_spec import TurnSpec
from agsdk_notebook.budget import BUDGET_LOCK, Budget
from agsdk_notebook.errors import AgentError, BudgetError, StoppedError
from agsdk_notebook.messages import Reply, Request
from agsdk_notebook.store import batches, spending
from agsdk_notebook.tables.batches.executor import BatchExecutor
from agsdk_notebook.tables.cost import CostEstimate, JobLimits, get_requests_per_row
from agsdk_notebook.tables.executor import (
    RECORDED_FAILURE_MESSAGE,
    UPDATE_INTERVAL_SECONDS,
    RequestExecutor,
    RequestFactory,
    RowRunner,
    RowTask,
    build_task_cache_request,
    estimate_task_tokens,
)
from agsdk_notebook.tables.job_lock import JobLock
from agsdk_notebook.tables.progress import JobProgress
from agsdk_notebook.text import pluralize

#: The total cost is projected from at least this many requests, so that one long answer does not stop a job.
_MIN_PROJECTION_SAMPLE = 5


class TableJob:
    """Runs an operator's requests, in any number of rounds, on behalf of `run`."""

    def __init__(
        self, run: MeteredRun, spec: TurnSpec, request_factory: RequestFactory, limits: JobLimits, progress: JobProgress
    ) -> None:
        self.store = run.workspace.store
        self.is_batch = limits.is_batch
        self._run = run
        self._spec = spec
        self._request_factory = request_factory
        self._limits = limits
        self._progress = progress
        #: The tasks of the first lookup, which identify the job.
        self._first_tasks: Sequence[RowTask] = ()
        self.replay_cache = spec.create_replay_cache(run.workspace, for_rows=True)
        if self.replay_cache:
            self.replay_cache.row_value_names = request_factory.row_value_names
        self._executor = RequestExecutor(
            run, spec, request_factory, limits, progress, self.replay_cache, self._check_projection
        )
        self.client = self._executor.client
        self.batch_executor = BatchExecutor(
            run, spec, request_factory, progress, self.client, self._prepare_batch, self._confirm_projection
        )
        #: An online job ignores batches with `--again`, and without replay.
        self.uses_claims = limits.is_batch or bool(self.replay_cache and spec.replay_mode != "again")
        self._backend = self.batch_executor if limits.is_batch else self._executor
        self._cost_budget = Budget(limits.max_cost, _create_cost_error) if limits.max_cost else None
        if self._cost_budget:
            run.budgets.append(self._cost_budget)

    async def run_requests(
        self,
        tasks: Sequence[RowTask],
        answer_tokens: int,
        *,
        is_size_confirmed: bool,
        fail_fast: bool = False,
        later_token_counts: Sequence[int] = (),
        row_runner: RowRunner | None = None,
    ) -> None:
        """Set the `value` or `error` of each task, from the cache or from the model.

        Args:
            tasks: The requests of one round. Those of the first round identify the job.
            answer_tokens: The assumed size of each answer, for the estimate.
            is_size_confirmed: The user has chosen the number of rows, so only the cost may need confirmation.
            fail_fast: Abort the job when any task fails.
            later_token_counts: The prompt tokens of each request of later rounds, for the estimate.
            row_runner: Runs each task, even a cached one, if the rows have tools.

        Raises:
            AgentError: The job was stopped, declined or aborted. The tasks that finished keep their results.
        """
        run = self._run
        uncached_tasks = await self.replay_cached(tasks, has_tools=row_runner is not None)
        if self.is_batch:
            new_tasks = self.batch_executor.select_unsubmitted(uncached_tasks)
        else:
            uncached_tasks = new_tasks = await self.batch_executor.collect_tasks(uncached_tasks)
        if new_tasks:
            token_counts = [task.estimated_tokens for task in new_tasks] * get_requests_per_row(self._spec)
            token_counts += later_token_counts
            await self._confirm_estimate(token_counts, answer_tokens, is_size_confirmed)
        if row_runner:
            uncached_tasks = [task for task in tasks if task.first_reply] + uncached_tasks
        self._progress.start_timer()
        try:
            with run.handle_first_stop(self._stop_gracefully):
                async with self._enter_round(has_uncached_tasks=bool(uncached_tasks)):
                    await self._run_backend(uncached_tasks, fail_fast, row_runner)
        finally:
            self._progress.update_turn()
            run.turn.add_note(self.replay_cache.save_to_record_file() if self.replay_cache else "")

    def record_context_window(self, request: Request, context_window: int) -> None:
        """Record the window for which the rows of `request` were split, since a replay has no server to query."""
        if self.replay_cache:
            self.replay_cache.record_context_window(request, context_window)
            self._run.turn.add_note(self.replay_cache.save_to_record_file())

    async def complete_tasks(self, replies: Mapping[RowTask, Reply], pack_keys_by_row: Mapping[str, str]) -> None:
        """Set and store each task's part of a pack's reply, and release the claims on the rows that were read."""
        for task, reply in replies.items():
            self._executor.complete_task(task, reply)
            if self.replay_cache:
                self.replay_cache.record_reply(task.cache_key, reply)
        if self.uses_claims:
            batches.release_packed_rows(self.store, pack_keys_by_row)
            await self.store.wait_until_flushed()
        if not self.replay_cache:
            return
        for task in replies:
            schema = task.schema or self._spec.schema
            if stored_reply := await self.client.commit_reply(task.cache_key, self._executor, schema):
                self._executor.complete_task(task, stored_reply)
        self._run.turn.add_note(self.replay_cache.save_to_record_file())

    async def _run_backend(self, tasks: Sequence[RowTask], fail_fast: bool, row_runner: RowRunner | None) -> None:
        if self.is_batch:
            await self.batch_executor.run_tasks(tasks, self._run.job_key or self._run.turn.id, fail_fast=fail_fast)
        else:  # Another run may have submitted a batch while this one waited for the confirmation or the lock.
            tasks = await self.batch_executor.collect_tasks(tasks)
            await self._executor.run_tasks(tasks, fail_fast=fail_fast, row_runner=row_runner)

    async def replay_cached(self, tasks: Sequence[RowTask], *, has_tools: bool = False) -> list[RowTask]:
        """Complete the tasks that have a cached reply, and return the others. Raise if those cannot be sent."""
        uncached_tasks: list[RowTask] = []
        last_yield_at = time.monotonic()
        is_offline = bool(self.client.offline_reason)
        self._first_tasks = self._first_tasks or tasks
        for task in tasks:
            if task.cache_key:  # An earlier lookup missed, and a second one would claim the next sample's key.
                if not task.estimated_tokens:  # A pack from an earlier batch has had no lookup.
                    request = self._request_factory.build_cache_request(task.content)
                    task.estimated_tokens = estimate_task_tokens(self._request_factory, task, request)
                uncached_tasks.append(task)
                continue
            request = build_task_cache_request(self._request_factory, task)
            task.cache_key, reply = self.client.lookup_reply(request, self._executor, task.schema or self._spec.schema)
            if reply and has_tools:  # Its later requests depend on what the tools return now.
                task.first_reply = reply
            elif reply:
                self._executor.complete_task(task, reply)
                self._progress.record_replayed(task.row_count, reply.usage)
            elif is_offline and self.replay_cache and self.replay_cache.has_failed(task.cache_key):
                task.error = RECORDED_FAILURE_MESSAGE
                self._progress.failed_count += task.row_count
            else:
                task.estimated_tokens = estimate_task_tokens(self._request_factory, task, request)
                uncached_tasks.append(task)
            if time.monotonic() > last_yield_at + UPDATE_INTERVAL_SECONDS:  # Let the event loop handle a Stop.
                self._progress.update_turn()
                await asyncio.sleep(0)
                last_yield_at = time.monotonic()
        self._progress.update_turn()
        if uncached_tasks:
            row_count = sum(task.row_count for task in uncached_tasks)
            scope = f" for {row_count:,} of {self._progress.format_total()}" if row_count else ""
            self.client.check_can_send(self._request_factory.build_cache_request(uncached_tasks[0].content), scope)
        return uncached_tasks

    @contextlib.asynccontextmanager
    async def _enter_round(self, *, has_uncached_tasks: bool) -> AsyncIterator[None]:
        """In the first round, identify the job, hold its lock, and load what its earlier runs spent."""
        async with contextlib.AsyncExitStack() as stack:
            if self.replay_cache and not self._run.job_key:
                # The store has this key, so its computation must not change.
                cache_keys = "".join(sorted(task.cache_key for task in self._first_tasks))
                self._run.job_key = hashlib.sha256(cache_keys.encode()).hexdigest()[:32]
                if has_uncached_tasks and self._spec.replay_mode != "again":
                    timeout_seconds = self._spec.resources.retry_limits.job_lock_timeout_seconds
                    lock = JobLock(self.store, self._run.job_key, timeout_seconds)
                    await stack.enter_async_context(lock.hold(self._show_lock_wait))
                    if self.is_batch:  # From here on, the claims of its batches exclude other runs.
                        await stack.aclose()
                self._load_spending()
            yield

    def _load_spending(self) -> None:
        """Count what earlier runs of this job spent toward `--max-cost`. `--again` starts from zero."""
        job_key = self._run.job_key
        if self._spec.replay_mode == "again" and not (self.is_batch and self.batch_executor.resume_job(job_key)):
            spending.reset_job_spending(self.store, job_key)
        self._read_job_spending()

    def _read_job_spending(self) -> None:
        if self._cost_budget and self._run.job_key:
            usage = spending.get_job_spending(self.store, self._run.job_key)
            with BUDGET_LOCK:
                self._cost_budget.spent = self._cost_budget.limit.measure(usage)

    async def _prepare_batch(self) -> None:
        self._read_job_spending()  # Another run may have collected a batch of this job.
        await self._check_projection()

    async def _confirm_estimate(self, token_counts: list[int], answer_tokens: int, is_size_confirmed: bool) -> None:
        """Ask before a round whose estimated cost or number of requests is over its threshold."""
        confirmation = self._run.confirmation
        if confirmation is None:
            return
        row_count = self._progress.row_count
        estimate = CostEstimate(self._spec.model, row_count, token_counts, answer_tokens, self._limits)
        total = confirmation.spent + confirmation.limit.measure(estimate.usage)
        if total > confirmation.limit.amount:
            await confirmation.confirm(str(estimate), total, f"To run the job, add {self._format_max_cost(total)}.")
        elif len(token_counts) > self._limits.max_unconfirmed_requests and not is_size_confirmed:
            option = (
                f"--limit {row_count} (limit={row_count})"
                if self._limits.has_limit_option
                else self._format_max_cost(total)
            )
            await confirmation.confirm(str(estimate), total, f"To run the job, add {option}.")

    def _project_total(self, budget: Budget) -> float:
        """Return the expected total at the end of this round, from the mean cost of its answers so far."""
        return budget.spent + budget.limit.measure(self._backend.statistics.project_remaining_usage())

    async def _check_projection(self) -> None:
        """Ask for confirmation if the actual usage so far has reached the confirmed amount, or projects past it."""
        confirmation = self._run.confirmation
        can_project = self._backend.statistics.answer_count >= _MIN_PROJECTION_SAMPLE
        if confirmation and can_project and self._project_total(confirmation) > confirmation.limit.amount:
            await self._confirm_projection(confirmation)
        while confirmation and confirmation.is_exhausted:  # Requests in flight are charged while the form is open.
            await self._confirm_projection(confirmation)

    async def _confirm_projection(self, confirmation: ConfirmationBudget) -> None:
        total = self._project_total(confirmation)
        description = (
            f"This job has spent {confirmation.format_spent()}, and has "
            f"{pluralize(self._backend.statistics.remaining_count, 'request')} left. "
            f"At this rate, the job will cost {confirmation.limit.format_amount(total)}."
        )
        remedy = f"The answers so far are kept. To continue, add {self._format_max_cost(total)}."
        try:
            with self._run.handle_first_stop(None):  # While the form is open, one Stop must cancel it.
                await confirmation.confirm(description, total, remedy)
        except AgentError as error:
            self._backend.abort(error)
            raise

    def _format_max_cost(self, total: float) -> str:
        assert self._run.confirmation
        suggestion = self._run.confirmation.format_suggested_limit(total)
        return f"--max-cost {suggestion} (max_cost={suggestion!r})"

    def _stop_gracefully(self) -> None:
        condition = " without --again" if self._spec.replay_mode == "again" and not self.is_batch else ""
        self._backend.abort(StoppedError(f"Stopped. Run the cell again{condition} to resume."))

    def _show_lock_wait(self) -> None:
        """Show that another run holds the job's lock. Raise `StoppedError` after Stop."""
        self._backend.raise_if_aborted()
        self._progress.update_turn("Waiting for another run of the same rows, whose answers will be replayed")


def _create_cost_error(budget: Budget) -> BudgetError:
    return BudgetError(
        f"This job has spent {budget.format_spent()} in all its runs, and has reached --max-cost {budget.limit}. "
        "Its answers are kept. Increase --max-cost (max_cost=) to continue."
    )
