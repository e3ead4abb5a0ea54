"""`evaluate` and `compare`: their metrics, the alignment of their inputs, and their reports."""

import enum
import json
import re
import sys

import numpy as np
import pandas as pd
import polars as pl
import pydantic
import pytest
from IPython.lib.pretty import pretty
from sklearn.metrics import cohen_kappa_score

from agsdk_notebook import InputError, compare, estimate_shares, evaluate
from tests.support.html_text import extract_text

# Of 5 a, 4 are answered a and 1 b. Of 3 b, 2 are answered b and 1 a. Both c are answered a.
TRUTH = pd.Series(list("aaaaabbbcc"), name="checked")
PREDICTED = pd.Series(list("aaaabbbaaa"), name="topic")


class Answer(enum.Enum):
    YES = "yes"
    NO = "no"


class Hit(pydantic.BaseModel):
    code: str


def test_metrics_match_worked_example():
    score = evaluate(PREDICTED, TRUTH)

    assert score["agreement"] == 0.6
    assert score["interval"] == pytest.approx([0.3127, 0.8318], abs=1e-4)
    # Chance agreement is 0.5 * 0.7 + 0.3 * 0.3 = 0.44.
    assert score["kappa"] == pytest.approx((0.6 - 0.44) / (1 - 0.44))
    assert score["confusion"] == {"a": {"a": 4, "b": 1}, "b": {"a": 1, "b": 2}, "c": {"a": 2}}
    assert score["labels"] == {
        "a": pytest.approx({"precision": 4 / 7, "recall": 4 / 5, "f1": 8 / 12, "support": 5}),
        "b": pytest.approx({"precision": 2 / 3, "recall": 2 / 3, "f1": 2 / 3, "support": 3}),
        "c": {"precision": None, "recall": 0, "f1": 0, "support": 2},
    }


def test_kappa_matches_scikit_learn_on_random_labels():
    predicted, truth = np.random.default_rng(0).integers(0, [[4], [5]], (2, 200))
    assert evaluate(predicted, truth)["kappa"] == pytest.approx(cohen_kappa_score(predicted, truth))


def test_score_of_single_label_has_no_kappa_and_is_strict_json():
    score = evaluate([True, True], ["yes", "yes"])
    assert json.loads(json.dumps(score, allow_nan=False))["kappa"] is None


def test_multi_label_field_counts_each_label_separately():
    score = evaluate([["a", "b"], np.array(["a"]), [], {"b"}], ["b, A", ["a", "b"], [], []])

    assert score["agreement"] == 0.5
    assert score["labels"] == {
        "A": {"precision": 1, "recall": 1, "f1": 1, "support": 2},
        "b": {"precision": 0.5, "recall": 0.5, "f1": 0.5, "support": 2},
    }


@pytest.mark.parametrize(
    "truth",
    [
        pytest.param(["Yes ", "no.", None, "YES"], id="words"),
        pytest.param([Answer.YES, Answer.NO, None, Answer.YES], id="enums"),
        pytest.param(pd.Series([1, 0, np.nan, 1]), id="floats"),
        pytest.param(pd.Series(["y", "n", " ", "y"], dtype="category"), id="categories"),
        pytest.param(pl.Series([True, False, None, True]), id="polars"),
    ],
)
def test_equivalent_spellings_are_one_label(truth):
    score = evaluate(pd.Series([True, False, True, False], dtype="boolean"), truth)
    assert [score["agreed"], score["scored"], score["no_truth"], len(score["labels"])] == [2, 3, 1, 2]


def test_declared_labels_with_equivalent_spellings_stay_distinct():
    predicted = pd.Series(pd.Categorical(["N", "0", "P"]))
    assert evaluate(predicted, [0, 0, "p "])["confusion"] == {"0": {"0": 1, "N": 1}, "p": {"p": 1}}


def test_row_with_error_is_unanswered_and_null_answer_is_scored():
    result = pd.DataFrame({"answer": ["a", None, None, "a"], "error": [None, "Refused.", None, None]})

    score = evaluate(result, ["a", "a", "a", None])

    assert score["confusion"] == {"a": {"a": 1, "none": 1}}
    assert "Not scored: 1 with no ground truth, 1 with no answer." in repr(score)


def test_sample_is_aligned_with_whole_column_and_other_labelled_rows_are_reported():
    score = evaluate(PREDICTED[[9, 0, 5]], TRUTH)
    assert [score["agreed"], score["scored"], score["not_predicted"]] == [2, 3, 7]


def test_full_result_is_aligned_with_part_of_truth():
    score = evaluate(PREDICTED, TRUTH[[9, 0, 5]])
    assert [score["agreed"], score["scored"], score["no_truth"]] == [2, 3, 7]


@pytest.mark.parametrize(
    "index",
    [pd.Index([0] * 10), pd.MultiIndex.from_product([range(2), range(5)])],
    ids=["duplicates", "two levels"],
)
def test_equal_indexes_are_aligned_by_position(index):
    assert evaluate(PREDICTED.set_axis(index), TRUTH.set_axis(index))["agreed"] == 6


def test_column_of_frame_is_chosen_by_other_argument_or_by_field():
    result = pd.DataFrame({"topic": PREDICTED, "mood": "glad", "error": None})
    labels = pd.DataFrame({"mood": "sad", "topic": TRUTH})

    assert evaluate(result, labels.topic)["agreed"] == 6
    assert evaluate(result, labels[["topic"]])["agreed"] == 6
    assert evaluate(result, labels, field="mood")["agreed"] == 0


@pytest.mark.parametrize("name", ["similarity", "agreement"])
def test_field_named_like_extra_column_is_scored_if_truth_has_its_name(name):
    result = pd.DataFrame({name: PREDICTED, "reason": "none", "error": None})
    assert evaluate(result, TRUTH.rename(name))["agreed"] == 6


@pytest.mark.parametrize(
    ("predicted", "truth", "expected_message"),
    [
        (PREDICTED[:6], TRUTH[4:], "only predicted has the label 0, and only truth has 6"),
        (PREDICTED, TRUTH.rename(str), "do not match"),
        (PREDICTED[:2].set_axis([1, 0]), TRUTH.set_axis([0, 1] * 5), "truth has the duplicate index label 0"),
        (PREDICTED.set_axis([0, 1] * 5), TRUTH[:2], "predicted has the duplicate index label 0"),
        (PREDICTED, TRUTH[[7, 2, 5]].reset_index(drop=True), r"index of truth counts from 0.*head\(3\)"),
        (list(PREDICTED[:4]), TRUTH, "4 and 10 rows"),
        (pd.DataFrame({"a": PREDICTED, "b": PREDICTED}), TRUTH, "field="),
        (PREDICTED, "checked", "truth must be a Series"),
        ([[{"code": "a"}]], ["a"], "predicted has nested values"),
        ([[Hit(code="a")]], ["a"], "predicted has nested values"),
    ],
)
def test_mismatched_input_is_rejected(predicted, truth, expected_message):
    with pytest.raises(InputError, match=expected_message):
        evaluate(predicted, truth)


@pytest.mark.parametrize(("function", "argument_count"), [(evaluate, 2), (compare, 3), (estimate_shares, 2)])
def test_missing_extra_is_named(monkeypatch, function, argument_count):
    for name in ("sklearn.metrics", "scipy.stats", "scipy.special"):
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(InputError, match=rf"{function.__name__} needs .*\[tables\]"):
        function(*[TRUTH] * argument_count)


def test_report_has_agreement_then_labels_then_confusion_in_both_formats():
    score = evaluate(PREDICTED, TRUTH)
    for text in (pretty(score), extract_text(score._repr_html_())):
        assert re.match(r"(?s)60.0% agreement \(95% interval 31.3% to 83.2%\).*precision.*57.1%.*Confusion", text)


def test_report_does_not_repeat_name_that_both_columns_have():
    assert "topic agrees with the ground truth in 6 of 10 rows" in repr(evaluate(PREDICTED, TRUTH.rename("topic")))


def test_report_lists_most_frequent_errors_if_there_are_many_labels():
    truth = [f"t{number}" for number in range(40)]
    text = repr(evaluate(["t1"] * 3 + truth, ["t0"] * 3 + truth))
    assert text.endswith("Most frequent errors\ntruth  answer  rows\nt0     t1         3")


@pytest.mark.parametrize(("function", "argument_count"), [(evaluate, 1), (compare, 2), (estimate_shares, 1)])
def test_markup_in_label_or_name_is_displayed_as_text(function, argument_count):
    label = "<img src=x> $5 **and** $6"
    runs = [pd.Series([label], name="<script>"), pd.Series(["other"])]
    assert label in extract_text(function(*runs[:argument_count], [label])._repr_html_())


def test_comparison_matches_worked_example():
    # Both are right in 10 rows, only the first in 1, only the second in 7, and neither in 2.
    first = ["a"] * 11 + ["b"] * 9
    second = ["a"] * 10 + ["b"] + ["a"] * 7 + ["b", "c"]

    comparison = compare(first, second, ["a"] * 20)

    assert [comparison["first"], comparison["second"], comparison["difference"]] == [0.55, 0.85, 0.3]
    assert comparison["p_value"] == pytest.approx(2 * (1 + 8) / 2**8)
    half_width = 1.96 * ((10 / 22 - (6 / 22) ** 2) / 22) ** 0.5
    assert comparison["interval"] == pytest.approx([6 / 22 - half_width, 6 / 22 + half_width])
    assert comparison["rows"].correct.to_dict() == {
        10: "first",
        **dict.fromkeys(range(11, 18), "second"),
        19: "neither",
    }
    assert pretty(comparison).startswith("Second minus first: +30.0 points (95% interval +1.5 to +53.0)")


def test_comparison_of_equal_runs_has_no_difference():
    comparison = compare(PREDICTED, PREDICTED, TRUTH)
    assert [comparison["difference"], comparison["p_value"], len(comparison["rows"])] == [0, 1, 0]


def test_comparison_of_full_run_and_sample_reports_unscored_rows():
    sample = pd.DataFrame({"answer": ["c", "a", None, "b"], "error": [None, None, "Refused.", None]}, [9, 0, 1, 5])

    comparison = compare(PREDICTED, sample, TRUTH.drop(5).reindex(TRUTH.index))

    assert comparison["rows"].to_dict("index") == {9: {"first": "a", "second": "c", "truth": "c", "correct": "second"}}
    assert "Not scored: 1 with no ground truth, 1 with no answer, 6 in only one run." in repr(comparison)


def test_comparison_without_scored_row_is_rejected():
    with pytest.raises(InputError, match="No row has a ground truth"):
        compare(["a"], ["a"], [None])
