"""`chat.ask(over=...)` and `--over`, which give one answer for all rows of a table."""

import json
import re
from collections import Counter

import pandas as pd
import pytest

from agsdk_notebook import BudgetError, InputError, ModelError
from agsdk_notebook.views import static_output
from tests.support.cells import enter_cell
from tests.support.provider import MockError, MockReply

TICKETS = pd.DataFrame({"text": [f"ticket t{index}x is about\nbilling" for index in range(3000)]})
TICKET_ID_PATTERN = re.compile(r"t\d+x")


def make_count_reply(request):
    """Return the number of tickets in `request`, including those counted in earlier notes."""
    earlier_counts = map(int, re.findall(r"counted (\d+)", request.last_text))
    ticket_count = len(TICKET_ID_PATTERN.findall(request.last_text)) + sum(earlier_counts)
    if "JSON object" in request.last_text:
        return json.dumps({"answer": ticket_count})
    return f"counted {ticket_count} " + "and so on " * 60


async def count_tickets(chat):
    with enter_cell("a"):
        return await chat.ask("How many?", over=TICKETS, schema=int)


@pytest.fixture(params=[10**6, 2000], ids=["large window", "small window"])
def context_window(request, chat, provider):
    """Configure `chat` with each context window size, and `provider` to count tickets."""
    provider.default_reply = make_count_reply
    chat.use(chat.model, context_window=request.param)
    chat.tools.remove("run_python")
    return request.param


@pytest.fixture
def long_rows():
    return [f"{index} " + "word " * 10_000 for index in range(200)]


async def test_every_row_is_sent_once_and_counted_in_answer(chat, provider, context_window):
    turn = await count_tickets(chat)

    assert turn.value == 3000
    assert "read 3,000 of 3,000 rows" in static_output.format_turn_summary(turn)
    prompts = [request.last_text for request in provider.requests]
    assert Counter(TICKET_ID_PATTERN.findall("\n".join(prompts))) == {f"t{index}x": 1 for index in range(3000)}
    assert any("Merge them" in prompt for prompt in prompts) == (context_window == 2000)
    row_counts = re.findall(r"Notes on ([\d,]+) rows", prompts[-1])
    assert sum(int(row_count.replace(",", "")) for row_count in row_counts) == 3000
    assert turn.usage.total_tokens == 120 * len(prompts)


async def test_rerun_replays_answer_and_adds_it_to_context_once(chat, provider, context_window):
    await count_tickets(chat)
    provider.requests.clear()

    turn = await count_tickets(chat)

    assert turn.value == 3000
    assert provider.requests == []
    await chat.ask("And why?")
    assert provider.requests[-1].texts[0].startswith("How many?")
    assert provider.requests[-1].texts[1:] == ['{"answer": 3000}', "And why?"]


async def test_small_table_referenced_in_prompt_is_sent_once_in_one_request(chat, provider):
    sales = pd.DataFrame({"city": ["Lima", "Oslo"], "day": pd.to_datetime(["2027-01-04", None])}).set_index("city")

    await chat.ask("Sum up {{sales.day}}.", over=sales.day, variables={"sales": sales})

    (request,) = provider.requests
    assert request.last_text.startswith("Sum up the table.")
    assert request.last_text.endswith('{"city": "Lima", "day": "2027-01-04 00:00:00"}\n{"city": "Oslo", "day": null}')


async def test_numeric_series_is_sent_with_integer_index(chat, provider):
    await chat.ask("Which year was best?", over=pd.Series({2019: 5, 2020: 9}))
    assert '{"index": 2020, "value": 9}' in provider.requests[0].last_text


@pytest.mark.parametrize(
    ("table", "prompt", "expected_message"),
    [
        pytest.param(["short", "long " * 9000], "Themes?", "Row 2 has about", id="row exceeds context window"),
        pytest.param([], "Themes?", "no rows", id="empty table"),
        pytest.param("text", "Themes?", "needs a DataFrame", id="string"),
        pytest.param([1], "{{row}}", "use --each", id="row placeholder"),
    ],
)
async def test_invalid_input_raises_before_any_request(chat, provider, table, prompt, expected_message):
    chat.use(chat.model, context_window=2000)
    with pytest.raises((InputError, ModelError), match=expected_message):
        await chat.ask(prompt, over=table)
    assert provider.requests == []


async def test_failed_chunk_fails_turn(chat, provider):
    chat.use(chat.model, context_window=2000)
    provider.default_reply = lambda request: MockError(400) if "t2000x" in request.last_text else "notes"
    with pytest.raises(ModelError, match="HTTP 400"):
        await chat.ask("Themes?", over=TICKETS)


async def test_notes_too_long_to_merge_fail_turn(chat, provider):
    chat.use(chat.model, context_window=2000)
    provider.default_reply = "endless notes " * 300
    with pytest.raises(ModelError, match="too long to merge"):
        await chat.ask("Themes?", over=TICKETS[:100])


async def test_preview_reports_chunk_count_without_sending(chat, provider, long_rows):
    assert "in 200 chunks" in chat.preview("Themes?", over=long_rows)
    assert provider.requests == []


async def test_expensive_table_requires_max_cost(chat, provider, long_rows):
    with pytest.raises(BudgetError, match=r"Nothing was sent.*--max-cost"):
        await chat.ask("Themes?", over=long_rows)
    assert provider.requests == []


async def test_chunk_requests_stop_at_max_cost(chat, provider, long_rows):
    provider.default_reply = MockReply("notes", usage=(12_000, 100))

    with pytest.raises(BudgetError, match="has reached --max-cost"):
        await chat.ask("Themes?", over=long_rows, max_cost=13_000)

    assert len(provider.requests) == 2


async def test_final_request_is_not_sent_after_chunks_exhaust_max_cost(chat, provider, long_rows):
    provider.default_reply = MockReply("notes", usage=(12_000, 100))

    with pytest.raises(BudgetError, match="has reached --max-cost"):
        await chat.ask("Themes?", over=long_rows[:6], max_cost=6 * 12_100)

    assert len(provider.requests) == 6


def test_truncation_note_suggests_over_and_is_absent_with_over(kernel):
    kernel.run("import pandas as pd\ntickets = pd.DataFrame({'text': [f't{n}x' for n in range(5000)]})")

    # Without --over, the column is sent as a profile.
    output = kernel.run("%%agent\nThe themes of {{tickets.text}}").text
    assert "tickets.text: 4,994 of 5,000 rows omitted" in output
    assert "--over tickets.text" in output

    # With --over, every row is sent.
    output = kernel.run("%%agent --over tickets.text -o themes\nThe themes of {{tickets.text}}").text
    assert "read 5,000 of 5,000 rows" in output
    assert "omitted" not in output
