"""`--votes`: several independent answers for each row."""

import itertools
import json
from typing import Literal

import pandas as pd
import pydantic
import pytest

from agsdk_notebook import AgentError, BudgetError, InputError
from tests.support.batch_jobs import PROMPT, use_short_batch_delays
from tests.support.packs import read_pack
from tests.support.provider import MockError, MockReply
from tests.support.record_files import RecordingProject


class Label(pydantic.BaseModel):
    topic: Literal["a", "b", "c"]
    is_urgent: bool
    reason: str


def make_label(topic, is_urgent, reason=""):
    return json.dumps({"topic": topic, "is_urgent": is_urgent, "reason": reason})


def answer_uniquely(provider):
    """Make every answer differ from all others, in a pack or in an ordinary request."""
    numbers = itertools.count()

    def make_reply(request):
        answers = [{"id": line["id"], "answer": str(next(numbers))} for line in read_pack(request)]
        return json.dumps({"answers": answers}) if answers else str(next(numbers))

    provider.default_reply = make_reply


async def run_votes(chat, provider, replies, **options):
    """Return the turn of a job whose only row gets `replies` as its votes, in order."""
    provider.enqueue(*replies)
    return await chat.create_table_job("each", [["x"]], PROMPT, votes=len(replies), concurrency=1, **options).start(
        chat
    )


async def test_result_is_earliest_whole_answer_with_most_majority_fields(chat, provider):
    votes = [("a", True), ("b", False), ("b", True), ("b", True), ("c", True)]
    replies = [make_label(*vote, reason=f"vote {index}") for index, vote in enumerate(votes)]
    turn = await run_votes(chat, provider, replies, schema=Label)
    assert list(turn.value) == ["topic", "is_urgent", "reason", "agreement", "error"]
    assert list(turn.value.iloc[0, :4]) == ["b", True, "vote 2", 0.6]
    # Of the 10 pairs, 3 agree on the topic, 6 on the urgency, and 1 on both.
    assert turn.value.attrs["votes"] == {
        "count": 5,
        "rows": 1,
        "unanimous": 0,
        "test_retest": 0.1,
        "fields": {"topic": 0.3, "is_urgent": 0.6},
        "unanswered": 0,
    }
    assert "agree 10.0% of the time" in " ".join(turn.notes)


async def test_agreement_is_share_of_selected_answer_if_no_answer_has_every_majority(chat, provider):
    votes = [("b", True), ("a", False), ("a", False), ("c", True), ("b", True), ("a", False), ("c", True)]
    turn = await run_votes(chat, provider, [make_label(*vote) for vote in votes], schema=Label)
    assert list(turn.value.loc[0, ["topic", "is_urgent", "agreement"]]) == ["b", True, 2 / 7]


@pytest.mark.parametrize(
    ("schema", "replies", "expected_answer"),
    [
        (None, ["No", "Yes.", " yes"], "Yes."),
        (int, ["1", "2", "2"], 2),
        (list[Literal["a", "b"]], ['["a"]', '["b", "a"]', '["a", "b"]'], ["b", "a"]),
        (Literal["a", "A"] | None, ['"a"', '"A"', '"A"'], "A"),
    ],
)
async def test_votes_are_compared_by_type(chat, provider, schema, replies, expected_answer):
    frame = (await run_votes(chat, provider, replies, schema=schema)).value
    assert frame.answer[0] == expected_answer
    assert frame.agreement[0] == 2 / 3


async def test_failed_vote_lowers_agreement_and_is_asked_by_next_run(chat, provider):
    turn = await run_votes(chat, provider, [MockError(400, "bad"), "yes", "yes"])
    assert list(turn.value.loc[0, ["answer", "agreement"]]) == ["yes", 2 / 3]
    assert turn.value.error.isna().all()
    assert turn.value.attrs["votes"]["test_retest"] == 1
    assert "No answer for 1 of 3 votes" in " ".join(turn.notes)
    provider.enqueue("yes")
    assert (await chat.each(["x"], PROMPT, votes=3)).agreement[0] == 1
    assert len(provider.requests) == 4


async def test_identical_rows_share_votes_and_unasked_rows_have_no_agreement(chat, provider):
    turn = await chat.create_table_job("each", [["x", None, "x", "y"]], PROMPT, votes=3, limit=3).start(chat)
    assert len(provider.requests) == 3
    assert list(turn.value.agreement.notna()) == list(turn.value.error.isna()) == [True, False, True, False]
    assert turn.row_progress == (2, 3)


@pytest.mark.parametrize("options", [{}, {"pack": 4}, {"batch": True}, {"pack": 4, "batch": True}], ids=str)
async def test_raising_votes_reuses_earlier_ones_and_never_repeats_one(session, chat, provider, options):
    use_short_batch_delays(session.workspace)
    answer_uniquely(provider)
    rows = pd.Series([1, 2, 3], index=["a", "a", "b"])
    plain = await chat.each(rows, PROMPT, **options)
    for vote_count in (2, 4, 3):
        frame = await chat.each(rows, PROMPT, votes=vote_count, **options)
        assert list(frame.answer) == list(plain.answer)
        assert list(frame.agreement) == [1 / vote_count] * 3
    requests = [*provider.requests, *provider.batch_requests]
    assert [len(read_pack(request)) for request in requests] == ([3] * 4 if "pack" in options else [0] * 12)
    assert len({request.last_text for request in requests}) == (1 if "pack" in options else 3)


async def test_again_asks_every_vote(chat, provider):
    answer_uniquely(provider)
    await chat.each([1], PROMPT, votes=2)
    frame = await chat.each([1], PROMPT, votes=2, again=True)
    assert len(provider.requests) == 4
    assert (await chat.each([1], PROMPT)).answer[0] == frame.answer[0]


async def test_record_file_replays_every_vote(provider, monkeypatch):
    project = RecordingProject(provider, monkeypatch)
    try:
        frame = await project.open_session().current_chat.each([1, 2], PROMPT, votes=3)
        chat = project.open_clone().current_chat
        pd.testing.assert_frame_equal(await chat.each([1, 2], PROMPT, votes=3), frame)
        with pytest.raises(AgentError, match="no recorded answer for 2 of 8 votes"):
            await chat.each([1, 2], PROMPT, votes=4)
    finally:
        await project.aclose()


async def test_each_vote_runs_its_own_tool_loop(chat, provider):
    def get_stock() -> int:
        return 3

    numbers = itertools.count()
    provider.default_reply = lambda request: (
        str(next(numbers)) if request.tool_results else MockReply(tool_calls=[("get_stock", {})])
    )
    for vote_count in (2, 3):
        frame = await chat.each([1], PROMPT, votes=vote_count, tools=[get_stock])
    assert list(frame.loc[0, ["agreement", "tool_calls"]]) == [1 / 3, 3]
    assert len(provider.requests) == 6


async def test_truth_scores_selected_answer(chat, provider):
    provider.enqueue("no", "yes", "yes")
    table = pd.DataFrame({"text": ["x"], "checked": ["yes"]})
    frame = await chat.each(table, PROMPT, votes=3, truth="checked", concurrency=1)
    assert frame.attrs["score"]["agreed"] == 1


async def test_preview_counts_votes_that_have_no_record(chat, provider):
    rows = list(range(25))
    await chat.each(rows, PROMPT, limit=5)
    assert "25 rows, 70 new requests" in await chat.create_table_job("each", [rows], PROMPT, votes=3).build_preview()
    assert (
        "25 rows, 6 new requests"
        in await chat.create_table_job("each", [rows], PROMPT, votes=3, pack=20).build_preview()
    )


async def test_confirmation_counts_every_vote(chat, provider):
    with pytest.raises(AgentError, match="300 rows, 1,200 new requests"):
        await chat.each(list(range(300)), PROMPT, votes=4)
    assert not provider.requests


async def test_cost_limit_leaves_complete_rows(chat, provider):
    with pytest.raises(BudgetError) as raised:
        await chat.each(list(range(200)), PROMPT, votes=3, max_cost=3000, concurrency=1)
    agreements = raised.value.turn.value.agreement
    assert agreements.iloc[0] == 1
    assert agreements.isna().iloc[-1]


@pytest.mark.parametrize(
    ("model", "settings", "message"),
    [
        ("local", {}, "temperature 0"),
        ("openai/mock", {"temperature": 0}, "temperature 0"),
        ("openai/mock", {"params": {"seed": 0}}, "seed=0"),
        ("openai/mock", {"params": {"options.temperature": 0}}, "options.temperature=0"),
        ("gemini/mock", {"params": {"generationConfig.topK": 1}}, "generationConfig.topK=1"),
    ],
)
async def test_deterministic_sampling_is_rejected(chat, provider, model, settings, message):
    chat.use(model, **settings)
    with pytest.raises(InputError, match=message):
        chat.create_table_job("each", [[1]], PROMPT, votes=3)


@pytest.mark.slow
def test_magic_reports_test_retest_agreement(kernel, provider):
    kernel.run("rows = ['x']")
    assert "Test-retest agreement" in kernel.run("%%agent --each rows --votes 2 -o result\n{{row}}").text


async def test_field_named_agreement_is_rejected(chat):
    with pytest.raises(InputError, match="--votes reserves"):
        await chat.each([1], PROMPT, votes=3, schema=pydantic.create_model("Answer", agreement=(bool, ...)))
