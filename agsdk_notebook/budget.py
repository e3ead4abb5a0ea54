"""Spending limits, and the `Budget` that enforces one for a chat, job, trigger, SDK config or calendar period."""

import re
import threading
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import Literal

from agsdk_notebook.errors import BudgetError, InputError
from agsdk_notebook.text import format_dollars, pluralize
from agsdk_notebook.usage import Usage

#: Only an SDK config's `budget_config` uses the last three.
Unit = Literal["usd", "tokens", "input_tokens", "output_tokens", "model_calls"]
Period = Literal["day", "month"]
PERIODS: tuple[Period, ...] = ("day", "month")
#: Guards every `Budget`, because `--while-busy` triggers run on the background loop's thread.
BUDGET_LOCK = threading.RLock()

_MEASURES: dict[Unit, Callable[[Usage], float]] = {
    "usd": lambda usage: usage.spent_usd,
    "tokens": lambda usage: usage.spent_tokens,
    "input_tokens": lambda usage: usage.prompt_tokens or 0,
    "output_tokens": lambda usage: (usage.output_tokens or 0) + (usage.thought_tokens or 0),
    "model_calls": lambda usage: int(usage.spent_tokens > 0),
}
_INTEGER = r"\d{1,3}(?:[,_]\d{3})+|\d+"
_SUFFIX_MULTIPLIERS = {"k": 1e3, "m": 1e6}


def parse_token_count(text: str) -> int | None:
    """Parse a count such as "50,000", "50k" or "1.5m". Return None if `text` is not one."""
    match = re.fullmatch(rf"({_INTEGER})|(\d+(?:\.\d+)?)([km])", text.strip().lower())
    if not match:
        return None
    if match[1]:
        return int(re.sub("[,_]", "", match[1]))
    return round(float(match[2]) * _SUFFIX_MULTIPLIERS[match[3]])


@dataclass(frozen=True)
class SpendingLimit:
    """A maximum `amount` of `unit`, in total or per calendar `period`."""

    amount: float
    unit: Unit
    period: Period | None = None

    @classmethod
    def parse(cls, value: object, *, periods: Collection[Period] = ()) -> "SpendingLimit":
        """Parse a token count (50000, "50k") or a dollar amount ("$5"), with an optional suffix such as "/day".

        Raises:
            InputError: `value` is neither, or its suffix is not one of `periods`.
        """
        text = str(int(value) if isinstance(value, float) and value.is_integer() else value)
        amount, separator, suffix = (part.strip() for part in text.partition("/"))
        period = next((period for period in periods if period == suffix.lower()), None)
        if separator and period is None:
            remedy = f"Use {' or '.join(f'/{name}' for name in periods)}." if periods else "Remove it."
            raise InputError(f"The spending limit {value!r} cannot have the period /{suffix} here. {remedy}")
        if match := re.fullmatch(rf"\$((?:{_INTEGER})(?:\.\d+)?|\.\d+)", amount):
            return cls(float(re.sub("[,_]", "", match[1])), "usd", period)
        if (tokens := parse_token_count(amount)) is None:
            raise InputError(
                f"A spending limit must be a token count (50000, 50k, 2m) or a dollar amount ($5), got {value!r}."
            )
        return cls(tokens, "tokens", period)

    def __str__(self) -> str:
        return self.format_amount(self.amount) + (f"/{self.period}" if self.period else "")

    @property
    def is_dollars(self) -> bool:
        return self.unit == "usd"

    def format_amount(self, amount: float) -> str:
        return format_dollars(amount) if self.is_dollars else pluralize(int(amount), "token")

    def measure(self, usage: Usage) -> float:
        """Return the usage of one request in this limit's unit, including estimates."""
        return _MEASURES[self.unit](usage)

    def sum_spent(self, usages: Iterable[Usage]) -> float:
        return sum(map(self.measure, usages))


class Budget:
    """A limit, the amount charged to it, and the amounts that requests in flight have reserved.

    A bounded request reserves the most that it can cost, which must fit. At most one request at a time is unbounded:
    it needs only a positive remainder. So the total exceeds the limit by at most that one request.
    """

    def __init__(
        self,
        limit: SpendingLimit,
        create_error: Callable[["Budget"], BudgetError],
        spent: float = 0,
        get_batch_usage: Callable[[], Usage] = Usage,
    ) -> None:
        """`create_error` returns the error for an exhausted budget, and `get_batch_usage` what batches reserve."""
        self.limit = limit
        self.spent = spent
        self.reserved = 0.0
        #: The most that the uncollected batches can cost. It may stay reserved for days, so no request waits for it.
        self.batch_reserved = 0.0
        self._get_batch_usage = get_batch_usage
        self._create_error = create_error
        self._request_count = 0
        self._has_unbounded_request = False

    @property
    def remaining(self) -> float:
        """The amount that is neither charged nor reserved."""
        return self.limit.amount - self.spent - self.reserved - self.batch_reserved

    @property
    def is_exhausted(self) -> bool:
        return self.spent + self.batch_reserved >= self.limit.amount

    def format_spent(self) -> str:
        spent = self.limit.format_amount(self.spent)
        if self.batch_reserved:
            return f"{spent} (and {self.limit.format_amount(self.batch_reserved)} reserved by `%agent batches`)"
        return spent

    def refresh_batch_reservation(self) -> None:
        self.batch_reserved = self.limit.measure(self._get_batch_usage())

    def create_error(self) -> BudgetError:
        return self._create_error(self)

    def reserve(self, amount: float, *, is_bounded: bool = True) -> bool:
        """Reserve `amount` for one request, and return False if it cannot be sent now. Hold `BUDGET_LOCK`."""
        if not self._can_reserve(amount, is_bounded):
            return False
        self.reserved += amount
        self._request_count += 1
        self._has_unbounded_request |= not is_bounded
        return True

    def release(self, amount: float, *, is_bounded: bool = True) -> None:
        """Undo `reserve`, after the request has been charged. Hold `BUDGET_LOCK`."""
        self._request_count -= 1
        self.reserved = self.reserved - amount if self._request_count else 0  # Rounding errors must not accumulate.
        self._has_unbounded_request &= is_bounded

    def charge(self, usage: Usage) -> None:
        """Add the actual usage of one request. Hold `BUDGET_LOCK`."""
        self.spent += self.limit.measure(usage)

    async def extend(self) -> None:
        """Raise `BudgetError` for this exhausted budget. A subclass may instead increase the limit."""
        raise self.create_error()

    def _can_reserve(self, amount: float, is_bounded: bool) -> bool:
        if is_bounded:
            return amount <= self.remaining and not self.is_exhausted
        return self.remaining > 0 and not self._has_unbounded_request
