"""`estimate_shares`: its estimates, its display, and the coverage of its intervals."""

import pandas as pd
import pytest

from agsdk_notebook import InputError, estimate_shares
from tests.support.html_text import extract_text
from tests.support.share_simulation import SCENARIOS, simulate_coverage

# Of 400 rows answered True, 15 of 20 checked are true. Of 600 answered False, 3 of 30 are.
PREDICTED = pd.Series([True] * 400 + [False] * 600, name="late")
TRUTH = pd.Series(["Yes "] * 15 + ["no"] * 5 + ["yes"] * 3 + ["no"] * 27, [*range(20), *range(400, 430)])


def test_estimate_matches_worked_example():
    shares = estimate_shares(PREDICTED, TRUTH)

    assert shares.counted.to_dict() == {False: 0.6, True: 0.4}
    assert shares.estimate.to_dict() == pytest.approx({True: 0.4 * 15 / 20 + 0.6 * 3 / 30, False: 0.64})
    # The normal approximation has the half-width 1.96 * sqrt(0.4² * 0.1875 / 20 + 0.6² * 0.09 / 30) = 0.1.
    assert shares.loc[True, ["low", "high"]].tolist() == pytest.approx([0.26, 0.46], abs=0.025)


def test_unanswered_rows_are_estimated_and_reported():
    result = pd.DataFrame({"answer": ["a"] * 6 + [None] * 4, "error": [None] * 6 + ["Refused."] * 4})

    shares = estimate_shares(result, pd.Series({0: "a", 9: "b"}))

    assert shares.estimate.to_dict() == {"a": 0.6, "b": 0.4}
    assert shares.attrs == {"rows": 10, "checked": 2, "unanswered": 4}
    assert "No answer: 4 rows" in repr(shares)
    assert "No answer: 4 rows" in extract_text(shares._repr_html_())


def test_unanswered_rows_that_nobody_checked_widen_interval_to_both_extremes():
    shares = estimate_shares(["a", "b", None, None], ["a", "b", None, None])
    assert shares.loc["a"].tolist() == [0.5, 0.5, 0.25, 0.75]


def test_fully_checked_table_has_exact_shares():
    shares = estimate_shares(list("aaab"), list("abbb"))
    assert shares.loc["b"].tolist() == [0.25, 0.75, 0.75, 0.75]


def test_declared_label_that_never_occurs_has_upper_limit():
    predicted = pd.Series(pd.Categorical(["a"] * 1000, ["a", "rare"]))
    shares = estimate_shares(predicted, predicted[-60:])
    assert shares.loc["rare"].tolist() == pytest.approx([0, 0, 0, 0.05], abs=0.01)


def test_multi_label_shares_need_not_sum_to_one():
    shares = estimate_shares([["a", "b"], ["a"]] * 50, [["a", "b"], ["a", "b"]] * 5 + [None] * 90)
    assert shares[["counted", "estimate"]].to_dict("list") == {"counted": [1, 0.5], "estimate": [1, 1]}


@pytest.mark.parametrize(
    ("predicted", "truth", "expected_message"),
    [(PREDICTED[-50:], PREDICTED, "only 50 of the 1,000 rows"), (PREDICTED, TRUTH[:0], "truth has no labels")],
)
def test_sample_result_or_empty_truth_is_rejected(predicted, truth, expected_message):
    with pytest.raises(InputError, match=expected_message):
        estimate_shares(predicted, truth)


def test_shares_display_bars_and_behave_as_data_frame(tmp_path):
    shares = estimate_shares(PREDICTED, TRUTH)
    shares.to_parquet(tmp_path / "shares.parquet")

    assert shares._repr_html_().count("margin-left") == 4
    assert type(shares * 100) is pd.DataFrame
    assert pd.read_parquet(tmp_path / "shares.parquet").to_dict() == shares.to_dict()
    shares["note"] = "added column"
    assert "added column" in shares._repr_html_()


@pytest.mark.slow
@pytest.mark.parametrize(("label_count", "checked_count"), SCENARIOS)
def test_intervals_cover_true_shares_with_biased_model(label_count, checked_count):
    result = simulate_coverage(label_count, checked_count, trial_count=250)
    assert result.coverage >= 0.93
    assert result.rare_label_coverage >= 0.93
    assert result.relative_width < (1.3 if label_count == 2 else 0.9)
