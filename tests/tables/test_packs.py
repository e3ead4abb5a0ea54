"""`--pack`: several rows in one request."""

import json
import random
import re
from typing import Literal

import pandas as pd
import pydantic
import pytest
from PIL import Image

from agsdk_notebook import AgentError, BudgetError, InputError, ModelError, Quote
from agsdk_notebook.tables.packs import select_answers
from agsdk_notebook.usage import Usage
from tests.support.batch_jobs import PROMPT, list_expected_answers
from tests.support.packs import make_pack_reply, read_pack
from tests.support.provider import MockError, MockReply


class Finding(pydantic.BaseModel):
    evidence: Quote


@pytest.fixture(autouse=True)
def answer_packs(provider):
    provider.default_reply = make_pack_reply


def list_pack_sizes(provider):
    """Return the number of rows of each request in descending order, with 0 for an ordinary request."""
    return sorted((len(read_pack(request)) for request in provider.requests), reverse=True)


async def test_rows_are_packed_and_lone_row_is_ordinary_request(chat, provider, protocol):
    run = chat.create_table_job("each", [[*range(7), 0]], PROMPT, pack=3).start(chat)
    turn = await run
    assert list(turn.value.answer) == list_expected_answers([*range(7), 0])
    assert list_pack_sizes(provider) == [3, 3, 0]
    assert turn.row_progress == (8, 8)


async def test_pack_has_only_referenced_columns_as_unescaped_json(chat, provider):
    frame = pd.DataFrame({"text": ['é"}\n{"id": 2}', "7"], "count": [1.5, None], "private": ["x", "y"]})
    await chat.each(frame, "Is {{row.text}} over {{row.count}}?", pack=2)
    assert provider.requests[0].last_text == (
        "The task:\nIs `row.text` over `row.count`?\n\nThe rows:\n"
        '{"id": 1, "row": {"text": "é\\"}\\n{\\"id\\": 2}", "count": 1.5}}\n'
        '{"id": 2, "row": {"text": "7", "count": null}}'
    )


@pytest.mark.parametrize("seed", range(3))
async def test_shuffled_missing_repeated_and_invented_ids_never_misplace_answer(chat, provider, seed):
    def make_reply(request):
        if not (lines := read_pack(request)):
            return make_pack_reply(request)
        rng = random.Random(f"{seed} {lines[0]}")
        answers = [{"id": rng.choice([-1, 0, 99, True, None, 1.5, [1]]), "answer": "wrong"}, "wrong"]
        for answer in json.loads(make_pack_reply(request))["answers"]:
            answers += rng.choice([[answer]] * 4 + [[], [answer, answer | {"answer": "wrong"}], [{"id": answer["id"]}]])
        rng.shuffle(answers)
        return json.dumps({"answers": answers})

    provider.default_reply = make_reply
    frame = await chat.each(list(range(40)), PROMPT, pack=5 + seed)
    assert list(frame.answer) == list_expected_answers(range(40))
    assert len(provider.requests) < 40


def test_zero_based_ids_give_no_answers():
    assert select_answers([{"id": index, "answer": index} for index in range(3)], 3) == {}


@pytest.mark.parametrize(
    "failure", [MockReply("no", finish_reason="safety"), MockReply("{", finish_reason="length"), MockError(400)]
)
async def test_failed_pack_is_split_until_bad_row_fails_alone(chat, provider, failure):
    provider.default_reply = lambda request: (
        failure if "5" in request.last_text[-200:].replace('"id": 5', "") else make_pack_reply(request)
    )
    turn = await chat.create_table_job("each", [list(range(8))], PROMPT, pack=8).start(chat)
    assert list(turn.value.error.notna()) == [row == 5 for row in range(8)]
    sizes_by_prompt = {request.last_text: len(read_pack(request)) for request in provider.requests}
    assert sorted(sizes_by_prompt.values()) == [0, 0, 2, 2, 4, 4, 8]
    assert "1 row failed: see the error column." in turn.notes


async def test_job_whose_requests_all_fail_ends_early(chat, provider):
    provider.default_reply = MockReply("no", finish_reason="safety")
    with pytest.raises(ModelError, match="aborted"):
        await chat.each(list(range(200)), PROMPT, pack=20)
    assert len(provider.requests) < 100


async def test_row_key_ignores_pack_size_and_neighbours_and_differs_from_unpacked_key(chat, provider):
    await chat.each(list(range(5)), PROMPT, pack=4)
    provider.requests.clear()

    frame = await chat.each([4, 2, 0], PROMPT, pack=2)
    assert list(frame.answer) == list_expected_answers([4, 2, 0])
    assert provider.requests == []

    await chat.each([4, 2], PROMPT)
    assert list_pack_sizes(provider) == [0, 0]


async def test_usage_of_pack_is_divided_among_its_rows(chat):
    await chat.each(list(range(4)), PROMPT, pack=4)
    frame = await chat.each([1], PROMPT, pack=4)
    assert frame.attrs["replayed_tokens"] == 120 / 4


def test_split_usage_adds_up_to_original():
    usage = Usage(101, None, 7, None, 108, cost_usd=0.5)
    assert Usage.aggregate(usage.split(4)) == usage


async def test_quote_from_neighbouring_row_is_asked_again(chat, provider):
    answers = [{"id": item_id, "answer": {"evidence": "apple"}} for item_id in (1, 2)]
    provider.enqueue(json.dumps({"answers": answers}), '{"evidence": "pear"}')
    frame = await chat.each(["an apple", "a pear"], PROMPT, schema=Finding, pack=2)
    assert list(frame.evidence) == ["apple", "pear"]
    assert provider.requests[1].last_text == "Row a pear"


async def test_scalar_schema_is_not_wrapped_twice(chat, provider):
    provider.enqueue('{"answers": [{"id": 2, "answer": null}, {"id": 1, "answer": "a"}]}')
    frame = await chat.each([1, 2], PROMPT, schema=Literal["a", "b"] | None, pack=2)
    assert list(frame.answer.isna()) == [False, True]
    assert len(provider.requests) == 1


async def test_pack_shrinks_to_fit_context_window(chat, provider):
    chat.use(chat.model, context_window=4000)
    rows = [f"{index} " + "word " * 500 for index in range(8)]
    frame = await chat.each(rows, PROMPT, pack=8)
    assert frame.error.count() == 0
    assert list_pack_sizes(provider) == [3, 3, 2]


async def test_max_cost_covers_all_runs_of_packed_job(chat, provider):
    provider.default_reply = lambda request: MockReply(make_pack_reply(request), usage=(3000, 20))
    options = {"pack": 2, "max_cost": 5000, "concurrency": 1}
    with pytest.raises(BudgetError) as error:
        await chat.each(list(range(10)), PROMPT, **options)
    request_count = len(provider.requests)
    assert error.value.turn.value.answer.count() == 2 * request_count > 0

    with pytest.raises(BudgetError):
        await chat.each(list(range(10)), PROMPT, **options)
    assert len(provider.requests) == request_count


@pytest.mark.parametrize(("prompt", "attach"), [("{{row.photo}}", ()), ("Describe it.", "{{row.photo}}")])
async def test_pack_with_row_attachment_is_refused(chat, prompt, attach):
    with pytest.raises(InputError, match="Remove --pack"):
        await chat.each([{"photo": Image.new("RGB", (8, 8))}], prompt, attach=attach, pack=2)


def test_preview_prices_options_as_their_own_previews_do(chat):
    def preview(**options):
        return chat.create_table_job(
            "each", [list(range(400))], "A rule. " * 200 + PROMPT, schema=bool, **options
        ).preview()

    costs = dict(re.findall(r"ith (--[-\w ]+): about \$(\d+\.\d+)", preview()))
    options_by_flags = {
        "--pack 20": {"pack": 20},
        "--batch": {"batch": True},
        "--pack 20 --batch": {"pack": 20, "batch": True},
    }
    assert costs == {
        flags: re.search(r"\$(\d+\.\d+)", preview(**options))[1] for flags, options in options_by_flags.items()
    }
    assert "400 rows, 20 new requests" in preview(pack=20)


async def test_confirmation_shows_cost_of_options(chat):
    with pytest.raises(AgentError, match=r"With --pack 20: about \$.*with --batch: about \$"):
        await chat.each(list(range(1001)), PROMPT)
