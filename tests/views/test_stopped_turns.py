"""What the footer and the Usage tab say about a turn that the user or a spending limit stopped."""

import threading

import pytest

from agsdk_notebook.errors import BudgetError
from agsdk_notebook.text import format_dollars
from agsdk_notebook.usage import Usage
from agsdk_notebook.views import usage_chart
from tests.support.provider import MODELS_BY_PROTOCOL, MockReply
from tests.support.waiting import wait_until_async


def test_job_at_its_cost_limit_shows_kept_rows_and_fails_cell_without_traceback(saved_notebook):
    saved_notebook.run("rows = list(range(20))")

    execution = saved_notebook.try_run("%%agent --each rows -o labels --max-cost $0.002\nLabel {{row}}")

    assert execution.reply["ename"] == BudgetError.__name__
    assert execution.tracebacks == []
    assert " of 20 rows are kept in `labels`" in execution.text
    assert "Increase --max-cost" in execution.text
    assert "failed" not in execution.text
    # An error that no footer explains keeps its traceback.
    assert saved_notebook.try_run("import agsdk_notebook\nraise agsdk_notebook.BudgetError('x')").tracebacks


async def test_stopped_claude_answers_have_unknown_output_tokens_and_incomplete_cost(chat, provider):
    chat.use(MODELS_BY_PROTOCOL["messages"])
    for prompt in ("One", "Two"):
        provider.enqueue(MockReply(["Once upon a time", threading.Event()]))
        run = chat.start(prompt)
        await wait_until_async(lambda run=run: run.turn.text)
        await chat.stop()

    assert chat.usage.output_tokens.isna().all()
    assert chat.usage.prompt_tokens.tolist() == [100, 100]
    caveats = usage_chart.describe_uncounted_usage(chat.transcript.billed_turns, Usage())
    assert "The cost of 2 turns is incomplete" in caveats


@pytest.mark.parametrize(("amount", "expected"), [(0.1 + 0.2, "$0.30"), (0.3012, "$0.3012"), (0.0001, "$0.0001")])
def test_dollar_amount_has_four_decimals_only_for_a_fraction_of_a_cent(amount, expected):
    assert format_dollars(amount) == expected
