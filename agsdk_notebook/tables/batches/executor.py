"""`BatchExecutor`: the backend of a table job that submits its uncached requests as batches, and waits for them."""

import asyncio
import bisect
import itertools
import math
import time
import uuid
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace

from agsdk_notebook.agent.confirmation import ConfirmationBudget
from agsdk_notebook.agent.run import MeteredRun
from agsdk_notebook.agent.turn_spec import TurnSpec
from agsdk_notebook.budget import BUDGET_LOCK, Budget
from agsdk_notebook.errors import InputError, ModelError
from agsdk_notebook.providers.budget_gate import Reservation
from agsdk_notebook.providers.client import Client
from agsdk_notebook.providers.replay.keys import compute_request_digest
from agsdk_notebook.providers.request_steps import prepare_request
from agsdk_notebook.retry import CircuitBreaker
from agsdk_notebook.store import batches
from agsdk_notebook.store.batches import RowLocation, StoredBatch
from agsdk_notebook.tables.batches import lifecycle, results
from agsdk_notebook.tables.batches.lifecycle import BatchLifecycle
from agsdk_notebook.tables.batches.planning import BatchPlan, BatchPlanner
from agsdk_notebook.tables.batches.tracker import TASKS_PER_COMMIT, PendingRequest, TaskTracker, is_read_only
from agsdk_notebook.tables.executor import Backend, RequestFactory, RoundStatistics, RowTask, build_task_cache_request
from agsdk_notebook.tables.progress import JobProgress
from agsdk_notebook.text import pluralize
from agsdk_notebook.usage import Usage

#: A job ends after this many consecutive submissions that started no batch.
_MAX_FAILED_SUBMISSIONS = 6
_REQUESTS_PER_YIELD = 500
_ABORT_POLL_SECONDS = 0.1


class BatchExecutor(Backend):
    """Runs `RowTask`s through the batch API. A task that is in an earlier batch of the store waits for that batch.

    Args:
        run: The run that is charged.
        spec: Has the model and the schema.
        request_factory: Builds the request of each task.
        progress: Receives the row counts and the wait status.
        client: Has the model's capabilities and the replay cache. It sends nothing.
        before_submit: Awaited before each batch is planned. It may raise.
        extend_confirmation: Asks the user to raise the confirmed amount, and raises if the user declines.
    """

    def __init__(
        self,
        run: MeteredRun,
        spec: TurnSpec,
        request_factory: RequestFactory,
        progress: JobProgress,
        client: Client,
        before_submit: Callable[[], Awaitable[None]],
        extend_confirmation: Callable[[ConfirmationBudget], Awaitable[None]],
    ) -> None:
        super().__init__(spec.schema)
        self._run = run
        self._spec = spec
        self._store = run.workspace.store
        self._limits = spec.resources.batch_limits
        self._request_factory = request_factory
        self._progress = progress
        self._client = client
        self._before_submit = before_submit
        self._extend_confirmation = extend_confirmation
        self._tracker = TaskTracker(run, spec, request_factory, progress, client.replay_cache, self.complete_task)
        self.deferred_rows = self._tracker.deferred_rows
        self._lifecycles: dict[str, BatchLifecycle] = {}
        self._job_key = ""
        self._sample_counts: Counter[str] = Counter()
        self._poll_count = 0
        self._failed_submission_count = 0
        #: The estimated capacity of the provider's queue in prompt tokens, which only a rejection reveals.
        self._max_queued_tokens = math.inf

    def select_unsubmitted(self, tasks: Sequence[RowTask]) -> list[RowTask]:
        """Return the tasks that are in no batch yet."""
        self._assign_missing_keys(tasks)
        claimed_keys = batches.find_claimed_keys(self._store, [task.cache_key for task in tasks])
        return [task for task in tasks if task.cache_key not in claimed_keys]

    def locate_rows(self, rows: Sequence[RowTask]) -> dict[str, RowLocation]:
        """Return the location, by key, of each row of a `--pack` job that must not go into a new pack."""
        self._assign_missing_keys(rows)
        return self._tracker.locate_rows(rows)

    def _assign_missing_keys(self, tasks: Sequence[RowTask]) -> None:
        """Give each task a key for its claim. Without replay, the lookup sets none."""
        identity = ["without replay", lifecycle.serialize_model(self._spec.model)]
        for task in tasks:
            if not task.cache_key:
                digest = compute_request_digest(identity, build_task_cache_request(self._request_factory, task))
                task.cache_key = f"{digest}/{self._sample_counts[digest]}"
                self._sample_counts[digest] += 1

    def resume_job(self, job_key: str) -> bool:
        """Adopt the start time of an earlier `--again` run that has uncollected rows. Return whether there is one."""
        started_at = batches.find_job_start(self._store, job_key)
        self._tracker.job_started_at = started_at or self._tracker.job_started_at
        return started_at is not None

    async def run_tasks(self, tasks: Sequence[RowTask], job_key: str, *, fail_fast: bool = False) -> None:
        """Set each task's `value` or `error`. Raise the error that aborted the job, if any.

        The reservations count toward the job `job_key`. With `fail_fast`, any failed task aborts the job.
        """
        self._job_key = job_key
        self.statistics = RoundStatistics(len(tasks))
        await self._tracker.start_round(tasks, self.statistics, fail_fast=fail_fast)
        await self._wait_for_batches(self._advance_job)

    async def collect_tasks(self, tasks: Sequence[RowTask]) -> list[RowTask]:
        """Complete the tasks that have a result in an earlier batch, and return those that need an online request.

        Raises:
            InputError: A task is in a running batch, so an online request would pay for it twice.
        """
        if self._client.replay_cache is None or self._spec.replay_mode == "again":
            return list(tasks)
        tracker = self._tracker
        claimed_keys = batches.find_claimed_keys(self._store, [task.cache_key for task in tasks])
        claimed_tasks = [task for task in tasks if task.cache_key in claimed_keys or is_read_only(task)]
        await tracker.start_round(claimed_tasks, self.statistics, fail_fast=False)
        await self._wait_for_batches(self._poll_cancelled_batches)
        finished_tasks = set(claimed_tasks).difference(tracker.release_pending())
        return [task for task in tasks if task not in finished_tasks]

    async def _wait_for_batches(self, advance: Callable[[], Awaitable[bool]]) -> None:
        """Call `advance` at each poll until it returns True, and retry it after a transient error."""
        breaker = CircuitBreaker(self._limits.poll_backoff)
        try:
            while True:
                self.raise_if_aborted()
                try:
                    if await advance():
                        return
                    breaker.close()
                except ModelError as error:
                    breaker.record_failure(error)
                    is_outage = breaker.open_seconds > self._spec.resources.retry_limits.outage_timeout_seconds
                    if not error.retryable or is_outage or error is self._abort_error:
                        raise
                self._progress.update_turn(f"Retrying. {breaker.error}" if breaker.error else self._format_status())
                self._poll_count += 1
                delay = breaker.backoff.get_delay(self._poll_count, getattr(breaker.error, "retry_after", None))
                deadline = time.monotonic() + delay
                while not self._abort_error and time.monotonic() < deadline:
                    await asyncio.sleep(min(delay, _ABORT_POLL_SECONDS))
        finally:
            if open_ids := [batch.display_id for batch in self._get_open_batches()]:
                self._run.add_note(
                    f"Not collected yet: batch {', '.join(open_ids)}. "
                    "Run the cell again to collect the answers, or cancel with `%agent batches cancel ID`."
                )

    async def _advance_job(self) -> bool:
        """Poll the open batches, and submit what the budgets and the queue allow. Return whether the job is done."""
        tracker = self._tracker
        await self._poll_batches()
        while tracker.pending and not tracker.is_cancelled:
            self.raise_if_aborted()
            if tracker.waiting and tracker.has_only_failures:
                return False
            tracker.raise_if_only_failures()
            # Two runs of one job must not divide the same remainder of its `--max-cost`.
            with lifecycle.try_lock(self._store, self._job_key) as is_locked:
                if not (is_locked and await self._submit_next_batch()):
                    return False
        return not tracker.waiting

    async def _poll_cancelled_batches(self) -> bool:
        """Poll the open batches, and return whether none is left. Raise `InputError` if one is not being cancelled."""
        await self._poll_batches()
        for batch in self._get_open_batches():
            if batch.state not in batches.CANCELLED_STATES:
                row_count = sum(task.row_count for task in self._tracker.waiting[batch.id])
                raise InputError(
                    f"Nothing was sent, because batch {batch.display_id} is still running with "
                    f"{pluralize(row_count, 'row')} of this job. Add --batch (batch=True) to wait for it, "
                    f"or run `%agent batches cancel {batch.display_id}`."
                )
        return not self._tracker.waiting

    async def _poll_batches(self) -> None:
        for batch_id in list(self._tracker.waiting):
            self.raise_if_aborted()
            batch_lifecycle = self._get_lifecycle(batch_id)
            if batch_lifecycle is None:
                await self._tracker.finish_batch(batch_id, None, is_charged=False)
                continue
            rejection = None
            try:
                await batch_lifecycle.refresh_batch()
            except ModelError as error:
                if batch_lifecycle.batch.is_open:
                    raise
                rejection = error
            batch = batch_lifecycle.batch
            if not batch.is_open:
                await self._tracker.finish_batch(batch_id, batch, is_charged=batch_lifecycle.is_charged)
            if batch.phase == "collected":
                self._failed_submission_count = 0
                self._max_queued_tokens *= 2
            if rejection:
                self._record_failed_submission(batch, rejection, is_queue_full=rejection.status == 429)

    def _get_lifecycle(self, batch_id: str) -> BatchLifecycle | None:
        """Return the lifecycle of a stored batch, or None if another run has released and deleted it."""
        if batch_id not in self._lifecycles and (batch := batches.load_batch(self._store, batch_id)):
            self._add_lifecycle(batch)
        return self._lifecycles.get(batch_id)

    def _add_lifecycle(self, batch: StoredBatch) -> BatchLifecycle:
        spec = self._spec
        self._lifecycles[batch.id] = BatchLifecycle(self._run, self._job_key, spec.model, spec.resources, batch)
        return self._lifecycles[batch.id]

    def _get_open_batches(self) -> list[StoredBatch]:
        lifecycles = filter(None, map(self._get_lifecycle, self._tracker.waiting))
        return [batch_lifecycle.batch for batch_lifecycle in lifecycles if batch_lifecycle.batch.is_open]

    def _format_status(self) -> str:
        open_batches = self._get_open_batches()
        if not open_batches:
            return "Waiting to submit a batch"
        if unconfirmed_ids := [batch.id for batch in open_batches if batch.phase == "creating"]:
            return f"Checking whether the provider created batch {unconfirmed_ids[0]}"
        processed_count = sum(batch.succeeded_count + batch.failed_count for batch in open_batches)
        request_count = sum(batch.request_count for batch in open_batches)
        return (
            f"Waiting for the batch API: {processed_count:,} of "
            f"{pluralize(request_count, 'request')} processed. Stop does not cancel a batch"
        )

    # Submission

    async def _submit_next_batch(self) -> bool:
        """Submit some of the pending requests. Return False if none can be submitted before the next poll."""
        first_request = next(iter(self._tracker.pending.values()))
        requests = [
            request
            for request in self._tracker.pending.values()
            if request.min_output_tokens == first_request.min_output_tokens
        ]
        prompt_token_counts = [request.prompt_tokens for request in requests]
        max_count = self._count_queueable(prompt_token_counts)
        if not max_count:
            return False
        self._refresh_budgets()
        await self._before_submit()
        planner = BatchPlanner(self._spec.model, await self._client.get_capabilities(), max(prompt_token_counts))
        with BUDGET_LOCK:
            plan = planner.plan_batch(self._run.get_budgets(), prompt_token_counts, first_request.min_output_tokens)
        if plan.limiting_budget and not plan.request_count:
            usage = planner.compute_reservation(first_request.prompt_tokens, 1, plan.output_limit)
            return await self._handle_insufficient_budget(plan.limiting_budget, usage)
        if plan.limiting_budget and not self._lifecycles:
            self._add_budget_note(planner, plan, prompt_token_counts)
        batch_id = f"agsdk-{uuid.uuid4().hex[:16]}"
        requests = requests[: min(plan.request_count, max_count)]
        if len(requests) > TASKS_PER_COMMIT:
            requests.sort(key=lambda request: request.task.cache_key)
        requests, entries = await self._encode_requests(batch_id, requests, plan)
        return not entries or await self._submit_batch(
            self._build_batch(batch_id, requests, planner, plan), requests, entries
        )

    def _count_queueable(self, prompt_token_counts: Sequence[int]) -> int:
        """Return how many leading requests fit in one batch and in the provider's queue."""
        open_batches = self._get_open_batches()
        # An unconfirmed creation may be the first sign of an outage, and Anthropic's is identified by its size.
        if len(open_batches) >= self._limits.max_open_batch_count or any(
            batch.phase == "creating" for batch in open_batches
        ):
            return 0
        free_tokens = self._max_queued_tokens - sum(batch.prompt_tokens for batch in open_batches)
        count = bisect.bisect_right(list(itertools.accumulate(prompt_token_counts)), free_tokens)
        return min(count if open_batches else max(count, 1), self._limits.max_request_count)

    def _refresh_budgets(self) -> None:
        """Read the reservations of open batches from the store, and what other processes have spent and leased."""
        job_usage = batches.sum_reserved(self._store, lambda batch: batch.job_key == self._job_key)
        with BUDGET_LOCK:
            for budget in self._run.get_budgets():
                if budget.reserve(0):  # A calendar budget reads the other processes' leases only here.
                    budget.release(0)
                budget.refresh_batch_reservation()
                # This run is charged for the job's batches, also for those that an earlier kernel submitted.
                budget.batch_reserved = max(budget.batch_reserved, budget.limit.measure(job_usage))

    async def _handle_insufficient_budget(self, budget: Budget, request_usage: Usage) -> bool:
        """Return True to plan again now, or False to wait for a poll. Raise if `budget` cannot admit a request."""
        tracker = self._tracker
        if tracker.waiting:
            return False
        await tracker.recheck_pending()  # Another run may have spent the budget on these requests.
        if tracker.waiting or not tracker.pending:
            return True
        required_amount = budget.spent + budget.batch_reserved + budget.limit.measure(request_usage)
        if required_amount < budget.limit.amount:  # Online requests hold the rest, until they end.
            return False
        if isinstance(budget, ConfirmationBudget):
            await self._extend_confirmation(budget)
            budget.limit = replace(budget.limit, amount=max(budget.limit.amount, required_amount * 1.01))
            return True
        error = budget.create_error()
        reservation = budget.limit.format_amount(budget.limit.measure(request_usage))
        raise type(error)(f"The next row in a batch needs a reservation of {reservation}, which does not fit. {error}")

    def _add_budget_note(self, planner: BatchPlanner, plan: BatchPlan, prompt_token_counts: Sequence[int]) -> None:
        assert plan.limiting_budget
        limit = plan.limiting_budget.limit
        usage = planner.compute_reservation(sum(prompt_token_counts), len(prompt_token_counts), plan.output_limit)
        self._run.add_note(
            f"The limit of {limit} admits about {pluralize(plan.request_count, 'request')} at a time, so the batches "
            f"run in sequence. To submit all at once, raise --max-cost and each budget to leave "
            f"{limit.format_amount(limit.measure(usage))}."
        )

    async def _encode_requests(
        self, batch_id: str, requests: Sequence[PendingRequest], plan: BatchPlan
    ) -> tuple[list[PendingRequest], list[bytes]]:
        """Return the leading `requests` that fit in one batch, and their entries. Fail those that cannot be sent."""
        client = self._client
        api = self._tracker.api
        capabilities = await client.get_capabilities()
        redact = client.resources.credentials.redact
        encoded_requests: list[PendingRequest] = []
        entries: list[bytes] = []
        byte_count = 0
        for index, pending in enumerate(requests):
            if index % _REQUESTS_PER_YIELD == 0:
                self._progress.update_turn("Submitting a batch")
                await asyncio.sleep(0)
                self.raise_if_aborted()
            try:
                request = self._request_factory.build_request(pending.task.content)
                await client.check_media_supported(request.messages[0])
                await client.check_context_window(pending.task.estimated_tokens)
                client.shows_schema |= any("validation_error" in result for result in pending.results)
                if client.shows_schema:
                    request = request.with_schema_text()
                request = results.add_feedback(request, pending.results)
                request = await prepare_request(client.model, capabilities, request, redact, self._run.add_note)
                if plan.output_limit:
                    request = replace(request, max_output_tokens=plan.output_limit)
                if capabilities.rejected_features != (features := results.get_omitted_features(pending.results)):
                    capabilities = replace(capabilities, rejected_features=features)
                entry = api.encode_request(lifecycle.format_custom_id(batch_id, len(entries)), capabilities, request)
            except (ModelError, InputError) as error:
                self._tracker.fail_pending(pending, error)
                continue
            byte_count += len(entry) + 1
            if entries and byte_count > self._limits.max_bytes:
                break
            encoded_requests.append(pending)
            entries.append(entry)
        return encoded_requests, entries

    def _build_batch(
        self, batch_id: str, requests: Sequence[PendingRequest], planner: BatchPlanner, plan: BatchPlan
    ) -> StoredBatch:
        prompt_tokens = sum(request.prompt_tokens for request in requests)
        reserved_usage = planner.compute_reservation(prompt_tokens, len(requests), plan.output_limit)
        model = lifecycle.serialize_model(self._spec.model)
        return StoredBatch(
            id=batch_id,
            created_at=time.time(),
            model=model,
            signature=self._store.signer.sign("batch", batch_id, model),
            key_hash=lifecycle.hash_api_key(batch_id, self._spec.model, self._spec.resources),
            job_key=self._job_key,
            job_started_at=self._tracker.job_started_at,
            turn_id=self._run.turn.id,
            request_count=len(requests),
            prompt_tokens=prompt_tokens,
            output_limit=plan.output_limit,
            reserved_tokens=reserved_usage.spent_tokens,
            reserved_usd=reserved_usage.cost_usd,
        )

    async def _submit_batch(self, batch: StoredBatch, requests: Sequence[PendingRequest], entries: list[bytes]) -> bool:
        """Reserve, claim and submit `batch`. Return False if the next submission must wait for a poll."""
        tracker = self._tracker

        def store_claims() -> bool:
            reservation = Reservation()
            with BUDGET_LOCK:
                try:
                    return all(
                        reservation.add(budget, budget.limit.measure(batch.reserved_usage), is_bounded=True)
                        for budget in self._run.get_budgets()
                    ) and tracker.claim_requests(batch, requests)
                finally:  # The stored batch now holds the reservation.
                    reservation.release()
                    self._refresh_budgets()

        batch_lifecycle = self._add_lifecycle(batch)
        try:
            is_submitted = await batch_lifecycle.submit_batch(entries, store_claims)
        except ModelError as error:
            if not batch.is_open:
                await tracker.finish_batch(batch.id, batch, is_charged=False)
            # A single 429 may come from the limit on API requests, and not from the queue.
            is_queue_full = error.status == 429 and self._failed_submission_count > 0
            self._record_failed_submission(batch, error, is_queue_full=is_queue_full)
            raise
        if is_submitted:
            self._poll_count = 0
            if batch.request_count > 1:  # The queue may still refuse a single request, which must end the job.
                self._failed_submission_count = 0
        else:
            await tracker.recheck_pending()
        return is_submitted

    def _record_failed_submission(self, batch: StoredBatch, error: ModelError, *, is_queue_full: bool) -> None:
        """Lower the estimate of the queue's capacity, or count the failure. Raise `error` if it ends the job."""
        queued_tokens = sum(open_batch.prompt_tokens for open_batch in self._get_open_batches())
        if is_queue_full and error.retryable and (queued_tokens or batch.request_count > 1):
            self._max_queued_tokens = max(queued_tokens, batch.prompt_tokens // 2)
            return
        self._failed_submission_count += 1
        if not error.retryable or self._failed_submission_count >= _MAX_FAILED_SUBMISSIONS:
            self.abort(error)
            raise error
