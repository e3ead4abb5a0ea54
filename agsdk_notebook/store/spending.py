"""Spending totals per day and per table job, and the calendar budgets that all processes of a store share."""

import sqlite3
import uuid
from collections.abc import Iterable
from datetime import date
from pathlib import Path

import filelock

from agsdk_notebook.budget import Budget, Period, SpendingLimit
from agsdk_notebook.errors import ChatBudgetError
from agsdk_notebook.store import batches
from agsdk_notebook.store.database import Store
from agsdk_notebook.usage import Usage

_ADD_SQL = """INSERT INTO spending VALUES (?1, ?2, ?3, ?4)
    ON CONFLICT (scope, key) DO UPDATE SET tokens = tokens + ?3, usd = usd + ?4"""
_SUM_SQL = "SELECT total(tokens), total(usd) FROM spending WHERE scope = ? AND key BETWEEN ? AND ?"
#: A lease exceeds the reserved amount by this fraction of the limit, so that most requests need no transaction.
_LEASE_FRACTION = 0.01


def add_spending(store: Store, usage: Usage, job_key: str | None) -> None:
    """Add `usage` to today's total, and to the total of the job `job_key`, if any."""
    _add_to_total(store, "day", date.today().isoformat(), usage.spent_tokens, usage.spent_usd)
    if job_key:
        _add_to_total(store, "job", job_key, usage.spent_tokens, usage.spent_usd)


def _add_to_total(store: Store, scope: str, key: str, token_count: int, usd: float) -> None:
    """Queue an addition to a total, merged with any that is already queued."""
    with store.lock:
        if queued_write := store.get_deferred_write(("spending", scope, key)):
            *_, queued_token_count, queued_usd = queued_write.parameters
            token_count += queued_token_count
            usd += queued_usd
        store.defer_write(("spending", scope, key), _ADD_SQL, scope, key, token_count, usd)


def get_job_spending(store: Store, job_key: str) -> Usage:
    store.flush()
    return _sum_spending(store, "job", job_key, job_key)


def reset_job_spending(store: Store, job_key: str) -> None:
    store.defer_write(object(), "DELETE FROM spending WHERE scope = 'job' AND key = ?", job_key)
    store.defer_write(("spending", "job", job_key), _ADD_SQL, "job", job_key, 0, 0)  # Replaces a queued addition.


def _sum_spending(store: Store, scope: str, first_key: str, last_key: str) -> Usage:
    tokens, usd = store.query(_SUM_SQL, scope, first_key, last_key)[0]
    return Usage(total_tokens=int(tokens), cost_usd=usd)


class CalendarBudget(Budget):
    """A budget for the local day or month, counted over everything that uses the store.

    Each process reserves within a lease, which is a row of the `leases` table that other processes subtract from their
    remainder. A file lock shows whether the row's process is alive.
    """

    def __init__(self, store: Store, limit: SpendingLimit) -> None:
        super().__init__(limit, _create_error, get_batch_usage=lambda: batches.sum_reserved(store))
        self._store = store
        self._id = uuid.uuid4().hex
        self._leased = 0.0
        self._leased_by_others = 0.0
        self._liveness_lock: filelock.BaseFileLock | None = None
        self.refresh()

    @property
    def remaining(self) -> float:
        return super().remaining - self._leased_by_others

    def refresh(self) -> None:
        """Read the current period's total and the reservations of batches from the store."""
        self._store.flush()
        self.refresh_batch_reservation()
        today = date.today()
        first_day = today if self.limit.period == "day" else today.replace(day=1)
        self.spent = self.limit.measure(_sum_spending(self._store, "day", first_day.isoformat(), today.isoformat()))

    def charge(self, usage: Usage) -> None:
        super().charge(usage)
        self._leased -= self.limit.measure(usage)

    def release(self, amount: float, *, is_bounded: bool = True) -> None:
        super().release(amount, is_bounded=is_bounded)
        # These writes are queued after the charge, so another process never sees the release without it.
        if not self._request_count:
            self._leased = 0
            self._store.defer_write(object(), "DELETE FROM leases WHERE id = ?", self._id)
        elif not is_bounded:
            self._store.defer_write(object(), "UPDATE leases SET is_unbounded = 0 WHERE id = ?", self._id)

    def close(self) -> None:
        if self._liveness_lock and not self._request_count:
            self._store.flush()
            self._liveness_lock.release()
            Path(self._liveness_lock.lock_file).unlink(missing_ok=True)
            self._liveness_lock = None

    def _can_reserve(self, amount: float, is_bounded: bool) -> bool:
        if is_bounded and self._leased > 0 and self.reserved + amount <= self._leased:
            return super()._can_reserve(amount, is_bounded)
        if self._liveness_lock is None:
            self._liveness_lock = self._store.create_lock(self._id)
            with self._store.translate_errors():
                self._liveness_lock.acquire()
        with self._store.try_transaction() as connection:
            return connection is not None and self._renew_lease(connection, amount, is_bounded)

    def _renew_lease(self, connection: sqlite3.Connection, amount: float, is_bounded: bool) -> bool:
        """Extend this process's lease by `amount`. Return False if the budget has no room for it."""
        self.refresh()
        scope = f"{self.limit.unit}/{self.limit.period}"
        leases = connection.execute("SELECT * FROM leases WHERE scope = ? AND id != ?", (scope, self._id)).fetchall()
        live_leases = [lease for lease in leases if self._check_alive(connection, lease["id"])]
        self._leased_by_others = sum(lease["amount"] for lease in live_leases)
        can_reserve = super()._can_reserve(amount, is_bounded) and (
            is_bounded or not any(lease["is_unbounded"] for lease in live_leases)
        )
        if can_reserve:
            margin = max(min(self.limit.amount * _LEASE_FRACTION, self.remaining - amount), 0)
            self._leased = self.reserved + amount + margin
            is_unbounded = self._has_unbounded_request or not is_bounded
            connection.execute("REPLACE INTO leases VALUES (?, ?, ?, ?)", (self._id, scope, self._leased, is_unbounded))
        return can_reserve

    def _check_alive(self, connection: sqlite3.Connection, lease_id: str) -> bool:
        """Return whether the process that holds the lease is running. If it is not, delete the lease."""
        lock = self._store.create_lock(lease_id)
        try:
            with lock.acquire(blocking=False):
                connection.execute("DELETE FROM leases WHERE id = ?", (lease_id,))
        except filelock.Timeout:
            return True
        Path(lock.lock_file).unlink(missing_ok=True)
        return False


class CalendarBudgets:
    """The calendar budgets of one workspace: at most one per period."""

    def __init__(self, store: Store) -> None:
        self._store = store
        #: The limits that were set in code. Each overrides the project config's, and None removes it.
        self.overrides: dict[Period, SpendingLimit | None] = {}
        self.active: list[CalendarBudget] = []

    def update(self, project_limits: Iterable[SpendingLimit]) -> None:
        """Enforce `project_limits` and `overrides` from now on."""
        limits = {limit.period: limit for limit in project_limits} | self.overrides
        budgets = {budget.limit: budget for budget in self.active}
        self.active = [
            budgets.pop(limit) if limit in budgets else CalendarBudget(self._store, limit)
            for limit in limits.values()
            if limit
        ]
        for replaced_budget in budgets.values():
            replaced_budget.close()

    def close(self) -> None:
        for budget in self.active:
            budget.close()


def _create_error(budget: Budget) -> ChatBudgetError:
    limit = budget.limit
    period = "today" if limit.period == "day" else "this month"
    return ChatBudgetError(
        f"The budget of {limit} is spent: {budget.format_spent()} {period}, over all users of this store. "
        f"Raise it with `%agent budget AMOUNT/{limit.period}` or `chat.budget = 'AMOUNT/{limit.period}'`."
    )
