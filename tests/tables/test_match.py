"""`chat.match`: its result, its requests, and scoring against a ground truth."""

import pandas as pd
import polars as pl
import pytest

from agsdk_notebook import InputError, ModelError
from tests.support.judges import create_match_judge, parse_rows
from tests.support.provider import MockReply

LEFT = pd.DataFrame({"name": ["lamp, red", "desk, oak", "sofa", "lamp, crimson"]}, index=list("wxyz"))
RIGHT = pd.DataFrame({"name": ["oak desk", "blue chair", "red lamp"]}, index=[10, 20, 30])


def get_name(row):
    return row["name"] if isinstance(row, dict) else row


@pytest.fixture(autouse=True)
def judge(provider):
    provider.default_reply = create_match_judge(lambda row, other: get_name(row)[:4] in get_name(other))


async def test_result_has_picked_label_similarity_and_offered_labels(chat, provider, protocol):
    result = await chat.match(LEFT, RIGHT, "The same product.")

    assert list(result) == ["match", "similarity", "candidates", "error"]
    assert result.match.to_dict() == {"w": 30, "x": 10, "y": None, "z": 30}
    assert result.match.dtype == "Int64"
    assert result.similarity["w"] > result.similarity["z"] > 0
    assert result.similarity.isna().tolist() == [False, False, True, False]
    assert result.candidates["w"] == [30, 10, 20]
    assert result.error.isna().all()
    assert len(provider.requests) == 4


async def test_request_has_criterion_row_and_nearest_candidates_first(chat, provider):
    await chat.match(["東京 lamp"], ["desk", "lamp"], "Same {{kind}}.", variables={"kind": "product"})

    assert provider.requests[0].last_text == (
        'The criterion:\nSame product.\n\nThe row to match:\n{"row": "東京 lamp"}\n\n'
        'The candidates:\n{"id": 1, "row": "lamp"}\n{"id": 2, "row": "desk"}'
    )


async def test_footer_counts_matches_unmatched_rows_and_shared_picks(chat):
    turn = await chat.create_table_job("match", [LEFT.reset_index(drop=True), RIGHT], "Same.").start(chat)

    assert turn.notes == [
        "Matched 3 of 4 rows. For 1 row, none of the 3 candidates matched. Picked more than once: 1 right row."
    ]


@pytest.mark.parametrize(
    "convert", [pl.from_pandas, lambda frame: frame.name.tolist(), lambda frame: frame.to_dict("records")]
)
async def test_tables_without_index_are_labelled_by_position(chat, convert):
    result = await chat.match(convert(LEFT), convert(RIGHT), "Same.")
    assert result.match.to_dict() == {0: 2, 1: 0, 2: None, 3: 2}


async def test_multi_index_labels_are_tuples(chat):
    right = RIGHT.set_axis(pd.MultiIndex.from_tuples([("a", 1), ("a", 2), ("b", 1)]))
    result = await chat.match(LEFT[:2], right, "Same.")
    assert result.match.tolist() == [("b", 1), ("a", 1)]


@pytest.mark.parametrize(
    ("right_count", "options", "expected"),
    [(100, {}, 100), (101, {}, 10), (100, {"candidates": 3}, 3), (5, {"candidates": 30}, 5)],
)
async def test_number_of_candidates_follows_option_and_table_size(chat, provider, right_count, options, expected):
    result = await chat.match(["lamp"], [f"item {number}" for number in range(right_count)], "Same.", **options)
    assert len(result.candidates[0]) == len(parse_rows(provider.requests[0])[1]) == expected


async def test_small_table_that_exceeds_window_gives_ten_candidates(chat):
    chat.use("openai/gpt-4o", context_window=2000)
    result = await chat.match(["lamp"], [f"item {number} " * 10 for number in range(100)], "Same.")
    assert len(result.candidates[0]) == 10


@pytest.mark.parametrize("invalid_reply", ['{"match": 4}', '{"match": 0}', '{"match": true}', "{}"])
async def test_id_that_was_not_offered_is_asked_again(chat, provider, invalid_reply):
    provider.enqueue(invalid_reply)
    result = await chat.match(LEFT[:1], RIGHT, "Same.")
    assert result.match.tolist() == [30]
    assert len(provider.requests) == 2


async def test_job_fails_if_every_row_fails(chat, provider):
    provider.default_reply = '{"match": 9}'
    with pytest.raises(ModelError, match=r"Every row failed.*9 was not offered"):
        await chat.match(LEFT[:1], RIGHT, "Same.")


async def test_empty_and_oversized_rows_fail_alone_without_request(chat, provider):
    chat.use("openai/gpt-4o", context_window=2000)
    result = await chat.match([None, "lamp " * 5000, "lamp"], [" ", "red lamp"], "Same.")

    assert "empty" in result.error[0]
    assert "context window of openai/gpt-4o. The longest is this row" in result.error[1]
    assert result.candidates[2] == [1]
    assert result.match[2] == 1
    assert len(provider.requests) == 1


async def test_error_names_candidate_that_exceeds_window(chat):
    chat.use("openai/gpt-4o", context_window=2000)
    with pytest.raises(ModelError, match="The longest is the candidate 'manual'"):
        await chat.match(["lamp"], pd.Series({"lamp": "lamp", "manual": "word " * 5000}), "Same.")


async def test_empty_left_table_gives_empty_result(chat):
    assert (await chat.match(LEFT[:0], RIGHT, "Same.")).shape == (0, 4)


async def test_identical_left_rows_share_request_even_with_duplicate_labels(chat, provider):
    result = await chat.match(LEFT.loc[["w", "w"]], RIGHT, "Same.")
    assert result.match.tolist() == [30, 30]
    assert len(provider.requests) == 1


async def test_sample_and_earlier_rows_replay_in_larger_job(chat, provider):
    right = [f"lamp {number} desk {number * 7}" for number in range(120)]
    left = [f"lamp {number * 3}" for number in range(8)]
    sample = await chat.match(left[:6], right, "Same.", sample=3)
    result = await chat.match(left, right, "Same.")

    assert result.loc[sample.index].equals(sample)
    assert len(provider.requests) == 8


@pytest.mark.parametrize(
    ("left", "right", "prompt", "options", "message"),
    [
        (LEFT, RIGHT.set_axis([1, 2, 1]), "Same.", {}, "label 1 is duplicated"),
        (LEFT, RIGHT.set_axis(["a", None, "b"]), "Same.", {}, "duplicated or missing"),
        (LEFT, RIGHT[:0], "Same.", {}, "right table with no rows"),
        ([None, ""], RIGHT, "Same.", {}, "all empty"),
        (LEFT, "right", "Same.", {}, "--match needs a DataFrame"),
        (LEFT, RIGHT, " ", {}, "needs a criterion"),
        (LEFT, RIGHT, "Same {{row.name}}", {}, "sends whole rows"),
        (LEFT, RIGHT, "Same.", {"candidates": 0}, "positive integer"),
        (LEFT, RIGHT, "Same.", {"embed": "model"}, "must be a function"),
        (LEFT, RIGHT, "Same.", {"top": 3}, "requires --rank"),
        (["lamp"], RIGHT, "Same.", {"truth": "sku"}, "must be a DataFrame"),
        (LEFT.assign(sku=7), RIGHT, "Same.", {"truth": "sku"}, "set_index"),
        (
            LEFT.assign(sku=10),
            RIGHT,
            "See {{all}}",
            {"truth": "sku", "variables": {"all": LEFT.assign(sku=10)}},
            "would show",
        ),
    ],
)
async def test_invalid_input_is_rejected_before_any_request(chat, provider, left, right, prompt, options, message):
    with pytest.raises(InputError, match=message):
        await chat.match(left, right, prompt, **options)
    assert provider.requests == []


@pytest.mark.parametrize(
    ("labels", "expected"),
    [([30, 20, None, 30], [True, False, None, True]), (["30", "none", "none", ""], [True, False, True, None])],
)
async def test_truth_scores_labelled_rows_and_unknown_label_means_no_match(chat, labels, expected):
    result = await chat.match(LEFT.assign(sku=labels), RIGHT, "Same.", truth="sku")
    assert list(result.agrees.to_dict().values()) == expected
    assert result.attrs["score"]["agreed"] == 2


async def test_truth_series_is_scored_and_limits_sample_to_labelled_rows(chat):
    truth = pd.Series([30, 20], LEFT.index[:2])
    result = await chat.match(LEFT, RIGHT, "Same.", truth=truth, sample=3)
    assert result.agrees.tolist() == [True, False]


async def test_truth_reports_how_many_true_matches_were_offered(chat):
    job = chat.create_table_job(
        "match", [LEFT.assign(sku=[30, 20, None, 30]), RIGHT], "Same.", truth="sku", candidates=1
    )
    turn = await job.start(chat)
    assert "among the candidates: 2 of 3." in " ".join(turn.notes)


async def test_truth_column_stays_out_of_search_and_requests_also_in_later_run(chat, provider):
    embedded_texts = []

    def embed(texts):
        embedded_texts.extend(texts)
        return [[len(text), 1] for text in texts]

    left = LEFT.assign(sku="S-30")
    right = RIGHT.set_axis(["S-10", "S-20", "S-30"])
    await chat.match(left, right, "Same.", truth="sku", sample=2, embed=embed)
    await chat.match(left, right, "Same.", embed=embed)

    assert len(provider.requests) == 4
    assert "S-30" not in str([embedded_texts, [request.body for request in provider.requests]])


async def test_secret_reaches_neither_embed_function_nor_model(chat, provider, monkeypatch):
    secret = "sk-" + "k7Qx" * 10
    monkeypatch.setenv("OPENAI_API_KEY", secret)
    embedded_texts = []

    def embed(texts):
        embedded_texts.extend(texts)
        return [[1]] * len(texts)

    turn = await chat.create_table_job("match", [[f"lamp {secret}"], ["lamp"]], "Same.", embed=embed).start(chat)

    assert secret not in str([embedded_texts, provider.requests[0].body])
    assert "Redacted OPENAI_API_KEY" in turn.notes[0]


async def test_preview_counts_unrecorded_requests_and_shows_candidates(chat, provider):
    await chat.match(LEFT[:1], RIGHT, "Same.")
    preview = await chat.create_table_job("match", [LEFT, RIGHT], "Same.").build_preview()

    assert "4 rows, 3 new requests" in preview
    assert '{"row": {"name": "desk, oak"}}\n\nThe candidates:\n{"id": 1, "row": {"name": "oak desk"}}' in preview
    assert len(provider.requests) == 1


async def test_long_criterion_is_marked_for_claude_prompt_cache(chat, provider):
    provider.default_reply = MockReply('{"match": 1}', usage=(None, 5))
    await chat.match(LEFT, RIGHT, "Same product. " * 2000, model="anthropic/claude-sonnet-5")
    assert chat.usage.cached_tokens[0] > 0
