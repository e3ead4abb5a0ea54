"""Admission of a request against a list of budgets: its reservation and, in a table job, its output limit."""

import asyncio
import functools
import math
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field

from agsdk_notebook.budget import BUDGET_LOCK, Budget
from agsdk_notebook.providers import prices
from agsdk_notebook.providers.base import ModelCapabilities, StreamListener
from agsdk_notebook.providers.catalog import THINKING_BUDGET_TOKENS
from agsdk_notebook.providers.model import Model
from agsdk_notebook.providers.rate_limit.quotas import TokenEstimator
from agsdk_notebook.usage import Usage

#: The longest reply that is assumed possible, if neither `max_tokens` nor the context window gives a lower bound.
MAX_REPLY_TOKENS = 128_000
_MIN_OUTPUT_LIMIT = 256
#: An added output limit is at least this large if the budget allows. Nearly every model accepts it.
_PREFERRED_OUTPUT_LIMIT = 4096
#: The tokens that are left for reasoning, if the model has no thinking budget.
_REASONING_TOKENS = 2048
#: Covers the error of the prompt's estimate, and the surcharge for a cache write.
PROMPT_MARGIN = 1.25
#: Applied at each reply, so that one long reply does not enlarge the reservations of a whole job.
_LONGEST_REPLY_DECAY = 0.99
_POLL_INTERVAL_SECONDS = 0.01


@dataclass(slots=True)
class Reservation:
    """The amounts that one request holds in its budgets."""

    #: The output limit to add to the request, or None.
    max_output_tokens: int | None = None
    #: Each budget, the reserved amount, and whether that amount bounds the request's cost.
    entries: list[tuple[Budget, float, bool]] = field(default_factory=list)

    def add(self, budget: Budget, amount: float, *, is_bounded: bool) -> bool:
        """Reserve `amount` in `budget`. Return False if it refuses."""
        if is_reserved := budget.reserve(amount, is_bounded=is_bounded):
            self.entries.append((budget, amount, is_bounded))
        return is_reserved

    def release(self) -> None:
        with BUDGET_LOCK:
            for budget, amount, is_bounded in self.entries:
                budget.release(amount, is_bounded=is_bounded)
            self.entries.clear()


class BudgetGate:
    """Admits the requests of one turn or table job, in order, when every budget has room for them.

    Args:
        model: The model of the requests.
        get_budgets: Returns the current budgets, which the user may change while a job runs.
        before_reserve: Awaited before each attempt to reserve. It raises to cancel the request.
        get_concurrency: Returns a table job's concurrency. Without it, no request gets an output limit.
    """

    def __init__(
        self,
        model: Model,
        get_budgets: Callable[[], Sequence[Budget]],
        before_reserve: Callable[[], Awaitable[None]] | None = None,
        get_concurrency: Callable[[], int] | None = None,
    ) -> None:
        self._model = model
        self._get_budgets = get_budgets
        self._before_reserve = before_reserve
        self._get_concurrency = get_concurrency
        self._queue_lock = asyncio.Lock()
        self._reservation_count = 0
        self._token_estimator = TokenEstimator()
        self._longest_reply_tokens = 0.0
        self._is_reasoning = model.thinking not in (None, "none")
        #: The highest ratio of a reply's cost to its list price, which audio tokens or a priority tier raise. For a
        #: model whose cost is reported but not listed, it is the price of a token.
        self._price_factor = 0.0
        self._max_accepted_limit = 0
        self._max_supported_limit = math.inf
        self._get_token_prices = functools.cache(functools.partial(prices.get_token_prices, model))

    async def reserve(
        self, capabilities: ModelCapabilities, estimated_tokens: int, min_output_tokens: float, listener: StreamListener
    ) -> Reservation:
        """Wait until every budget admits a request, and return its reservation. Pass that to `release` afterwards.

        An added output limit is at least `min_output_tokens`, so `math.inf` prevents one.

        Raises:
            BudgetError: A budget is exhausted.
            InputError: A budget is in dollars, and the model has no price.
        """
        async with self._queue_lock:
            has_waited = False
            while True:
                if self._before_reserve:
                    await self._before_reserve()
                budgets = self._get_budgets()
                with BUDGET_LOCK:
                    reservation = self._try_reserve(budgets, capabilities, estimated_tokens, min_output_tokens)
                if reservation:
                    self._reservation_count += 1
                    if has_waited:
                        listener.set_wait_status("")
                    return reservation
                await extend_exhausted(budgets)
                if not self._reservation_count:
                    has_waited = True
                    listener.set_wait_status("Waiting for other requests that share a budget")
                await asyncio.sleep(_POLL_INTERVAL_SECONDS)

    def release(self, reservation: Reservation) -> None:
        self._reservation_count -= 1
        reservation.release()

    def record_reply(self, reservation: Reservation, estimated_tokens: int, usage: Usage) -> None:
        """Update the estimates with the `usage` of a reply, which may have been cut at its output limit."""
        self._token_estimator.record_usage(estimated_tokens, usage)
        output_tokens = (usage.output_tokens or 0) + (usage.thought_tokens or 0)
        self._longest_reply_tokens = max(output_tokens, self._longest_reply_tokens * _LONGEST_REPLY_DECAY)
        self._is_reasoning |= bool(usage.thought_tokens)
        prompt_tokens = usage.prompt_tokens or estimated_tokens
        prompt_price, output_price = self._get_list_prices(prompt_tokens) or (1, 1)
        if list_price := prompt_tokens * prompt_price + output_tokens * output_price:
            self._price_factor = max(self._price_factor, usage.spent_usd / list_price)
        self._max_accepted_limit = max(self._max_accepted_limit, reservation.max_output_tokens or 0)

    def is_untested_limit(self, max_output_tokens: int) -> bool:
        """Return True if the server has not yet accepted an output limit this large."""
        return max_output_tokens > self._max_accepted_limit

    def record_rejected_limit(self, max_output_tokens: int) -> None:
        """Record that a request failed with this output limit and succeeded without it."""
        self._max_supported_limit = min(self._max_supported_limit, max_output_tokens // 2)

    def _get_list_prices(self, prompt_tokens: int) -> tuple[float, float] | None:
        """Return the dollars per prompt token and per output token, or None. Sizes are rounded up, for the cache."""
        return self._get_token_prices(2 ** prompt_tokens.bit_length())

    def _try_reserve(
        self,
        budgets: Sequence[Budget],
        capabilities: ModelCapabilities,
        estimated_tokens: int,
        min_output_tokens: float,
    ) -> Reservation | None:
        if not budgets:
            return Reservation()
        prompt_tokens = math.ceil(self._token_estimator.estimate_prompt_tokens(1, estimated_tokens) * PROMPT_MARGIN)
        list_prices = self._get_list_prices(prompt_tokens)
        if list_prices is None and any(budget.limit.is_dollars for budget in budgets):
            prices.require_price(self._model)
        prompt_price, output_price = list_prices or (1, 1)
        # Until an unlisted cost is reported, the placeholder makes every reservation in dollars too large.
        price_factor = max(self._price_factor, 1) if list_prices else self._price_factor or 1e9

        def measure(budget: Budget, output_tokens: int) -> float:
            cost_usd = (prompt_tokens * prompt_price + output_tokens * output_price) * price_factor
            usage = Usage(prompt_tokens, None, output_tokens, None, prompt_tokens + output_tokens, cost_usd=cost_usd)
            return budget.limit.measure(usage)

        longest_reply = capabilities.max_tokens or min(capabilities.context_window or math.inf, MAX_REPLY_TOKENS)
        output_limit = None
        if self._get_concurrency:
            share = min(_count_affordable_tokens(budget, measure, self._get_concurrency()) for budget in budgets)
            if share < longest_reply:
                output_limit = self._choose_output_limit(share, min_output_tokens, longest_reply)
        if output_limit is None:
            return _reserve_unlimited(budgets, measure, int(longest_reply))
        # With nothing else in flight, a request may be the unbounded one, so that it is never cut.
        if not self._reservation_count and (reservation := _reserve_unlimited(budgets, measure, int(longest_reply))):
            return reservation
        reservation = Reservation(output_limit)
        if all(reservation.add(budget, measure(budget, output_limit), is_bounded=True) for budget in budgets):
            return reservation
        reservation.release()
        return None

    def _choose_output_limit(self, share: float, min_output_tokens: float, longest_reply: float) -> int | None:
        """Return the limit closest to `share` that a reply is likely to fit in, or None if none can be added."""
        model = self._model
        reasoning_tokens = _REASONING_TOKENS if self._is_reasoning else 0
        if model.traits.uses_thinking_budget and model.thinking in THINKING_BUDGET_TOKENS:
            reasoning_tokens = THINKING_BUDGET_TOKENS[model.thinking]
        needed = max(reasoning_tokens + _MIN_OUTPUT_LIMIT, 2 * self._longest_reply_tokens, min_output_tokens)
        output_limit = max(needed, min(share, max(2 * needed, _PREFERRED_OUTPUT_LIMIT), self._max_supported_limit))
        return None if output_limit >= longest_reply or output_limit > self._max_supported_limit else int(output_limit)


async def extend_exhausted(budgets: Sequence[Budget]) -> None:
    """Raise `BudgetError` for an exhausted budget, unless the user is asked and extends it."""
    for budget in budgets:
        if budget.is_exhausted:
            await budget.extend()


def _count_affordable_tokens(budget: Budget, measure: Callable[[Budget, int], float], concurrency: int) -> float:
    """Return the output tokens that each of `concurrency` requests could have within the remainder of `budget`."""
    prompt_amount = measure(budget, 0)
    amount_per_token = measure(budget, 1) - prompt_amount
    return (budget.remaining / concurrency - prompt_amount) / amount_per_token if amount_per_token else math.inf


def _reserve_unlimited(
    budgets: Sequence[Budget], measure: Callable[[Budget, int], float], longest_reply: int
) -> Reservation | None:
    """Reserve the longest possible reply in each budget where that fits, and go unbounded in the others."""
    reservation = Reservation()
    for budget in budgets:
        if not (
            reservation.add(budget, measure(budget, longest_reply), is_bounded=True)
            or reservation.add(budget, min(measure(budget, 0), budget.limit.amount), is_bounded=False)
        ):
            reservation.release()
            return None
    return reservation
