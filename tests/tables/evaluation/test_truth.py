"""Scoring the answers of `chat.each` against a ground truth column or series."""

import datetime
import enum
import json
import re
import sys
from pathlib import Path
from typing import Annotated, Literal

import pandas as pd
import polars as pl
import pydantic
import pytest

from agsdk_notebook import InputError, evaluate
from agsdk_notebook.views import static_output
from agsdk_notebook.views.terminal import TerminalTurnView
from tests.support.provider import MockError
from tests.support.table_labels import Label, make_label_reply

LEAK_MESSAGE = "would show the model the ground truth"
MOODS = pd.DataFrame(
    {
        "id": range(8),
        "true_mood": ["Glad ", "glad", "sad", "sad", None, "", "glad", "glad"],
        "true_urgent": ["no"] * 7 + [1],
    },
    index=["same"] * 8,
)
CHECKED_TEXTS = pd.DataFrame({"text": list("abcdef"), "checked": list("xyxyxy")})
ATTACHED_FRAME = pd.DataFrame({"checked": list("xyxy"), "text": list("abcd")})
CSV_FORMATS = [
    pytest.param("a.csv", {}, id="csv"),
    pytest.param("a.tsv", {"sep": "\t"}, id="tsv"),
    pytest.param("A.CSV", {"sep": ";", "encoding": "utf-8-sig", "lineterminator": "\r\n"}, id="excel csv"),
]


class Colour(enum.Enum):
    RED = "red"


class Tags(pydantic.BaseModel):
    tags: list[str]
    mood: Annotated[Literal["pos"], pydantic.AfterValidator(lambda _: "positive")]


async def test_score_excludes_rows_without_ground_truth_or_answer(chat, provider):
    provider.default_reply = lambda request: (
        MockError(400) if '"id": 6' in request.last_text else make_label_reply(request)
    )
    for _ in range(2):  # The second job replays, and must give the same score.
        result = await chat.each(MOODS, "{{row}}", schema=Label, truth="mood=true_mood")
        score = result.attrs["score"]
        assert result.agrees.tolist() == [True, True, False, False, pd.NA, pd.NA, pd.NA, True]
        assert score["agreement"] == 0.6
        assert score["no_truth"] == 2
        assert score["unanswered"] == 1
        assert score["interval"] == pytest.approx([0.2307, 0.8824], abs=1e-4)
        assert score["confusion"] == {"Glad": {"Glad": 3}, "sad": {"Glad": 2}}
        assert score["cost_per_1000_rows"] == pytest.approx(0.45)


async def test_ground_truth_column_is_not_sent(chat, provider):
    provider.default_reply = make_label_reply
    await chat.each(MOODS, "{{row}}", schema=Label, truth="mood=true_mood")
    assert len(provider.requests) == 8
    assert not any("true_mood" in request.last_text for request in provider.requests)


async def test_boolean_field_is_compared_with_words_and_numbers(chat, provider):
    provider.default_reply = make_label_reply
    result = await chat.each(MOODS, "{{row.id}}", schema=Label, truth="urgent=true_urgent")
    assert result.agrees.sum() == 7


@pytest.mark.parametrize(
    ("schema", "ground_truth", "answer", "expected_agreement"),
    [
        pytest.param(Colour, Colour.RED, "red", True, id="enum"),
        pytest.param(list[str], ["B", " a"], ["a", "b"], True, id="list"),
        pytest.param(datetime.date, pd.Timestamp("2027-01-02", tz="UTC"), "2027-01-02", True, id="date"),
        pytest.param(float, "3.10", 3.1, True, id="float"),
        pytest.param(str, "3.10", "3.1", False, id="numeric string"),
        pytest.param(str, "Nan", "Nan", True, id="string Nan"),
    ],
)
async def test_answer_is_compared_according_to_schema_type(
    chat, provider, schema, ground_truth, answer, expected_agreement
):
    provider.enqueue(json.dumps({"answer": answer}))
    frame = pd.DataFrame({"n": [1], "truth": [ground_truth]})
    result = await chat.each(frame, "{{row}}", schema=schema, truth="truth")
    assert result.agrees.tolist() == [expected_agreement]


async def test_list_field_is_scored_and_replay_keeps_cost_of_validation_retries(chat, provider):
    valid_reply = '{"tags": ["a", "b"], "mood": "pos"}'
    provider.default_reply = lambda request: valid_reply if len(request.texts) > 1 else "No JSON."
    frame = pd.DataFrame({"text": list("xyz"), "tags": ["['b', 'a']", "a, b", "a"]})

    result = await chat.each(frame, "{{row.text}}", schema=Tags, truth="tags")
    replayed_result = await chat.each(frame, "{{row.text}}", schema=Tags, truth="tags")

    assert result.agrees.tolist() == [True, True, False]
    assert set(result.mood) == {"positive"}
    assert len(provider.requests) == 6
    expected_cost = result.attrs["score"]["cost_per_1000_rows"]
    assert replayed_result.attrs["score"]["cost_per_1000_rows"] == pytest.approx(expected_cost)


@pytest.mark.parametrize(
    ("truth", "expected_message"),
    [("true_mood", "FIELD=true_mood"), ("mood=true_mod", "Did you mean 'true_mood'")],
    ids=["no field", "unknown column"],
)
async def test_invalid_truth_option_is_rejected(chat, truth, expected_message):
    with pytest.raises(InputError, match=expected_message):
        await chat.each(MOODS, "{{row}}", schema=Label, truth=truth)


@pytest.mark.parametrize("prompt", ["{{row.true_mood}}", "{{row.id}} {{frame}}", "{{row.id}} {{column_slice}}"])
async def test_prompt_that_references_ground_truth_is_rejected(chat, prompt):
    variables = {"frame": MOODS, "column_slice": MOODS.true_mood[:3]}
    with pytest.raises(InputError, match=LEAK_MESSAGE):
        await chat.each(MOODS, prompt, schema=Label, truth="mood=true_mood", variables=variables)


async def score_with_examples(chat, examples):
    return await chat.each(
        CHECKED_TEXTS[1:], "{{examples}} {{row.text}}", truth="checked", variables={"examples": examples}
    )


@pytest.mark.parametrize(
    "examples",
    [CHECKED_TEXTS[3:].reset_index(drop=True), CHECKED_TEXTS[:3], CHECKED_TEXTS[3:].to_dict("records")],
    ids=["different index", "partial overlap", "records"],
)
async def test_examples_that_contain_scored_rows_are_rejected(chat, examples):
    with pytest.raises(InputError, match=LEAK_MESSAGE):
        await score_with_examples(chat, examples)


async def test_examples_with_same_index_and_different_text_are_accepted(chat):
    result = await score_with_examples(chat, CHECKED_TEXTS[1:3].assign(text=["other", "more"]))
    assert result.agrees.count() == 5


@pytest.mark.parametrize(("file_name", "csv_options"), CSV_FORMATS)
async def test_attachment_that_contains_scored_rows_is_rejected(chat, tmp_path, file_name, csv_options):
    path = tmp_path / file_name
    ATTACHED_FRAME.to_csv(path, index=False, **csv_options)
    with pytest.raises(InputError, match=LEAK_MESSAGE):
        await chat.each(ATTACHED_FRAME, "{{row.text}}", truth="checked", attach=path)


@pytest.mark.parametrize(("file_name", "method_name"), [("t.xlsx", "to_excel"), ("t.parquet", "to_parquet")])
async def test_workbook_or_parquet_attachment_that_contains_scored_rows_is_rejected(chat, file_name, method_name):
    getattr(ATTACHED_FRAME, method_name)(file_name, index=False)
    with pytest.raises(InputError, match=LEAK_MESSAGE):
        await chat.each(ATTACHED_FRAME, "{{row.text}}", truth="checked", attach=file_name)


@pytest.mark.parametrize("content_kind", ["other rows", "empty", "malformed"])
@pytest.mark.parametrize(("file_name", "csv_options"), CSV_FORMATS)
async def test_attachment_without_scored_rows_is_accepted(chat, tmp_path, file_name, csv_options, content_kind):
    contents = {
        "other rows": ATTACHED_FRAME.assign(text=list("efgh")).to_csv(index=False, **csv_options),
        "empty": "",
        "malformed": 'a,"b\n1,2,3',
    }
    path = tmp_path / file_name
    path.write_text(contents[content_kind])

    result = await chat.each(ATTACHED_FRAME, "{{row.text}}", truth="checked", attach=path)

    assert result.agrees.count() == 4


class Hit(pydantic.BaseModel):
    code: str


class Coding(pydantic.BaseModel):
    codes: list[Hit]
    best: Hit | None
    topic: str


@pytest.mark.parametrize(("schema", "field"), [(Coding, "codes"), (Coding, "best"), (list[Hit], "answer")])
async def test_field_of_nested_objects_is_rejected_before_any_request(chat, provider, schema, field):
    with pytest.raises(InputError, match=f"{field}.*nested"):
        await chat.each(CHECKED_TEXTS, "{{row.text}}", schema=schema, truth=f"{field}=checked")
    assert provider.requests == []


async def test_limit_scores_only_rows_that_were_asked(chat):
    frame = pd.DataFrame({"n": range(50), "checked": ["x", None] * 25})

    result = await chat.each(frame, "{{row}}", limit=5, truth="checked")

    assert [result.attrs["score"][key] for key in ("scored", "no_truth", "unanswered")] == [3, 2, 0]
    assert result.agrees.count() == 3


async def test_score_in_attrs_equals_result_of_evaluate(chat, provider):
    provider.default_reply = make_label_reply
    result = await chat.each(MOODS, "{{row}}", schema=Label, truth="mood=true_mood")
    assert result.attrs["score"] | {"cost_per_1000_rows": None} == evaluate(result, MOODS.true_mood, field="mood")


async def test_truth_works_without_tables_extra(chat, provider, monkeypatch):
    monkeypatch.setitem(sys.modules, "sklearn.metrics", None)
    provider.default_reply = "x"

    turn = await chat.create_table_job("each", [CHECKED_TEXTS], "{{row}}", truth="checked").start(chat)

    report, _ = (
        output["data"]["text/plain"] for output in static_output.render_turn_outputs(turn, str, include_error=True)
    )
    assert report.startswith("50.0% agreement")
    assert "[tables]" in report
    assert "Confusion" in report


@pytest.mark.parametrize("truth", ["gold.mood", "mood=gold.mood", "mood=gold", "series", "frame"])
async def test_sample_draws_only_rows_that_have_label_in_series(chat, provider, truth):
    provider.default_reply = make_label_reply
    gold = pd.DataFrame({"mood": ["glad", None, None, None] * 10, "note": ""})
    truth = {"series": gold.mood.dropna(), "frame": gold}.get(truth, truth)

    result = await chat.each(
        gold.index.to_series() + 100, "{{row}}", schema=Label, sample=6, truth=truth, variables={"gold": gold}
    )

    assert result.agrees.tolist() == [True] * 6


async def test_series_that_labels_first_drawn_rows_selects_same_rows_as_plain_sample(chat):
    texts = pd.Series(range(30)).astype(str)
    labelled = await chat.each(texts, "{{row}}", sample=8)
    plain = await chat.each(texts, "{{row}}", sample=4)

    result = await chat.each(texts, "{{row}}", sample=4, truth=labelled.answer)

    assert result.index.equals(plain.index)


@pytest.mark.parametrize(
    ("table", "truth"),
    [
        pytest.param(CHECKED_TEXTS, CHECKED_TEXTS.checked.str.upper()[-4:], id="same name"),
        pytest.param(CHECKED_TEXTS, CHECKED_TEXTS.checked.rename("answer"), id="same values"),
        pytest.param(pl.DataFrame(CHECKED_TEXTS.to_dict("list")), list(CHECKED_TEXTS.checked), id="polars and list"),
    ],
)
async def test_column_from_which_series_comes_is_not_sent_also_in_later_run(chat, provider, table, truth):
    await chat.each(table, "{{row}}", truth=truth, sample=2)
    await chat.each(table, "{{row}}")
    assert sorted(request.last_text for request in provider.requests) == [f'{{"text": "{text}"}}' for text in "abcdef"]


@pytest.mark.parametrize(
    "shared_value",
    [CHECKED_TEXTS, CHECKED_TEXTS[["checked"]], CHECKED_TEXTS.checked[:3], CHECKED_TEXTS.add_prefix("old_")],
)
async def test_shared_value_that_contains_series_is_rejected(chat, shared_value):
    with pytest.raises(InputError, match=LEAK_MESSAGE):
        await chat.each(
            CHECKED_TEXTS.text, "{{gold}} {{row}}", truth=CHECKED_TEXTS.checked, variables={"gold": shared_value}
        )


@pytest.mark.parametrize(
    ("truth", "expected_message"),
    [
        (pd.Series({"z": "x"}), "do not match"),
        (pd.Series([None] * 6), "no label for any row"),
        (pd.Series([{"a": 1}] * 6), "nested values"),
        ("gold.chekced", "chekced"),
        ("glod.checked", "no column or variable 'glod.checked'"),
    ],
)
async def test_unusable_series_is_rejected_before_any_request(chat, provider, truth, expected_message):
    with pytest.raises(InputError, match=expected_message):
        await chat.each(CHECKED_TEXTS.text, "{{row}}", sample=2, truth=truth, variables={"gold": CHECKED_TEXTS})
    assert provider.requests == []


async def test_equal_jobs_in_loop_replay_first_answers(chat, provider):
    for _ in range(3):
        await chat.each(["a", "b"], "{{row}}")
    assert len(provider.requests) == 2


async def test_recipe_adds_answers_to_their_rows_if_index_has_duplicates(chat, provider):
    recipes = (Path(__file__).parents[3] / "docs/recipes.md").read_text(encoding="utf-8")
    (code,) = re.findall(r"(?m)^reviews\.\w+\(\**labels\).*", recipes)
    reviews = pd.DataFrame({"text": list("abcd")}, index=[1, 0, 1, 0])
    provider.default_reply = lambda request: request.last_text.upper()
    labels = await chat.each(reviews, "{{row.text}}")

    combined = eval(code, {"reviews": reviews, "labels": labels})

    assert (combined.text + combined.answer).tolist() == ["aA", "bB", "cC", "dD"]


async def test_terminal_prints_score_with_secrets_redacted(chat, provider, capsys):
    secret = "aB3dE5fG7h" * 8
    chat.workspace.credentials.register_secret(secret)
    provider.default_reply = "x"
    run = chat.create_table_job("each", [["a", "b"]], "{{row}}", truth=["x", secret]).start(chat)
    TerminalTurnView(run)

    await run

    output = capsys.readouterr().out
    assert output.startswith("50.0% agreement")
    assert secret[:30] not in output
