"""The token counts and cost of model requests."""

import operator
from collections.abc import Iterable
from dataclasses import dataclass, fields, replace
from typing import Any

#: A reported count or cost above this is invalid. Sums of smaller values fit in SQLite's integers.
_MAX_REPORTED_VALUE = 10**9


@dataclass(slots=True)
class Usage:
    """Token counts and cost in US dollars. None means unknown, not zero."""

    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    output_tokens: int | None = None
    thought_tokens: int | None = None
    total_tokens: int | None = None
    replayed_tokens: int | None = 0
    cost_usd: float | None = None
    #: Local estimates for requests whose provider reported no usage. Only budgets use them.
    estimated_tokens: int = 0
    estimated_usd: float = 0
    #: Tokens written to the prompt cache. Like `cached_tokens`, they are included in `prompt_tokens`.
    cache_write_tokens: int | None = None

    @classmethod
    def from_replayed(cls, original: "Usage") -> "Usage":
        """Return the usage of a replay: no cost, and the total of `original` as `replayed_tokens`."""
        return cls(0, 0, 0, 0, 0, replayed_tokens=original.total_tokens, cost_usd=0.0, cache_write_tokens=0)

    @classmethod
    def aggregate(cls, usages: Iterable["Usage"]) -> "Usage":
        """Return the sum of `usages`. The sum of no usages has zeros, not None."""
        usage_list = list(usages)
        return sum(usage_list, cls()) if usage_list else cls(0, 0, 0, 0, 0, 0, 0.0, cache_write_tokens=0)

    def __add__(self, other: "Usage") -> "Usage":
        """Sum the known values. A paid request's None plus a replay's zero stays None."""
        values: list[Any] = []
        for left, right in zip(_get_values(self), _get_values(other), strict=True):
            if left is None:
                values.append(None if right == 0 and self.spent_tokens else right)
            elif right is None:
                values.append(None if left == 0 and other.spent_tokens else left)
            else:
                values.append(left + right)
        return Usage(*values)

    def split(self, count: int) -> list["Usage"]:
        """Return `count` usages whose sum is this one, and whose token counts differ by at most 1."""
        totals = [(total, name.endswith("usd")) for name, total in zip(_FIELD_NAMES, _get_values(self), strict=True)]
        return [
            Usage(*[total and (total / count if is_usd else (total + index) // count) for total, is_usd in totals])
            for index in range(count)
        ]

    def drop_invalid_values(self) -> "Usage":
        """Return a provider's report without negative, non-finite or non-numeric values, which would corrupt budgets.

        One invalid count makes the whole usage unknown. An invalid cost makes only the cost unknown.
        """
        output_tokens = self.output_tokens
        thought_tokens = self.thought_tokens
        if isinstance(output_tokens, int) and isinstance(thought_tokens, int) and -thought_tokens <= output_tokens < 0:
            # The server counted more reasoning tokens than the output tokens that include them.
            return replace(self, output_tokens=0, thought_tokens=thought_tokens + output_tokens).drop_invalid_values()
        for value in _get_values(self):
            if value is not None and not (isinstance(value, (int, float)) and 0 <= value <= _MAX_REPORTED_VALUE):
                return Usage() if self.cost_usd is None else replace(self, cost_usd=None).drop_invalid_values()
        return self

    @property
    def spent_tokens(self) -> int:
        return (self.total_tokens or 0) + self.estimated_tokens

    @property
    def spent_usd(self) -> float:
        return (self.cost_usd or 0) + self.estimated_usd

    @property
    def has_uncounted_requests(self) -> bool:
        """Whether a request is missing from the counts."""
        return self.estimated_tokens > 0

    @property
    def has_unpriced_requests(self) -> bool:
        """Whether a request is missing from the cost."""
        if self.cost_usd is None:
            return self.spent_tokens > 0
        return self.has_uncounted_requests and self.cost_usd > 0


_FIELD_NAMES = [field.name for field in fields(Usage)]
_get_values = operator.attrgetter(*_FIELD_NAMES)
