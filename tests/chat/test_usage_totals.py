"""Usage totals that include turns with an unknown price or token count."""

import pandas as pd
import pytest

from agsdk_notebook.views import usage_chart
from tests.support.cells import ask_in_cell
from tests.support.provider import MockReply


@pytest.fixture
async def unpriced_chat(chat):
    """Return a chat with two billed turns and one replayed turn on a model that has no known price."""
    for cell_id in "aba":
        await ask_in_cell(chat, cell_id, cell_id, model="openai/unlisted")
    return chat


async def test_total_cost_is_unknown_when_no_turn_has_a_price(unpriced_chat):
    totals = unpriced_chat.usage_frame(total=True).iloc[0]
    assert totals.cost_usd is pd.NA
    assert totals.cached_tokens is pd.NA
    assert totals.unpriced_turns == 2
    assert usage_chart.format_usage_totals(unpriced_chat.transcript.billed_turns)["cost"] == "unknown"


async def test_partial_total_reports_number_of_excluded_turns(unpriced_chat, provider):
    provider.enqueue("priced", MockReply("uncounted", usage=None))
    await unpriced_chat.ask("c")
    await unpriced_chat.ask("d")

    totals = unpriced_chat.usage_frame(total=True).iloc[0]
    assert totals.total_tokens == 360
    assert totals.uncounted_turns == 1
    assert totals.unpriced_turns == 3
    turns = unpriced_chat.transcript.billed_turns
    assert usage_chart.format_usage_totals(turns)["cost"] == "$0.0004"
    html = usage_chart.render_usage_html(turns, unpriced_chat.budget_tracker.trigger_usage)
    assert "The cost of 3 turns is incomplete" in html
