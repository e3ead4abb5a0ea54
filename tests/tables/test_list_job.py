"""What `--match`, `--dedupe` and `--rank` share: the record file, the `tables` extra, and the magic's options."""

import contextlib
import sys

import pytest

from agsdk_notebook import InputError
from tests.support.judges import create_match_judge, create_rank_judge, parse_rows
from tests.support.record_files import RecordingProject

NAMES = [f"{'abc'[number % 3]} {'long name ' * 8}{number}" for number in range(30)]


def make_reply(request):
    is_match_request = parse_rows(request)[0] is not None
    judge = create_match_judge(lambda row, other: row[0] == other[0]) if is_match_request else create_rank_judge(len)
    return judge(request)


@pytest.mark.parametrize(
    ("operator", "tables"), [("match", [NAMES[:2], NAMES]), ("dedupe", [NAMES]), ("rank", [NAMES])]
)
async def test_record_file_replays_lists_that_were_sized_for_another_window(provider, monkeypatch, operator, tables):
    provider.info_responses["/props"] = {"default_generation_settings": {"n_ctx": 900}}
    async with contextlib.aclosing(RecordingProject(provider, monkeypatch)) as project:
        provider.default_reply = make_reply
        recorded = await getattr(project.open_session().current_chat, operator)(*tables, "The criterion.")
        assert max(len(parse_rows(request)[1]) for request in provider.requests) < 20
        provider.requests.clear()
        replayed = await getattr(project.open_clone().current_chat, operator)(*tables, "The criterion.")

    assert replayed.equals(recorded)
    assert provider.requests == []


async def test_missing_extra_names_install_command_and_does_not_affect_rank(chat, provider, monkeypatch):
    for name in ("candidates", "candidate_job", "operators.dedupe"):
        monkeypatch.delitem(sys.modules, f"agsdk_notebook.tables.{name}", raising=False)
    monkeypatch.delattr("agsdk_notebook.tables.candidates", raising=False)
    monkeypatch.setitem(sys.modules, "sklearn.feature_extraction.text", None)
    provider.default_reply = make_reply

    with pytest.raises(InputError, match=r'pip install "\.\[tables\]"'):
        await chat.dedupe(NAMES, "Same.")
    assert (await chat.rank(["a", "bb"], "The longest.")).index.tolist() == [1, 0]


@pytest.mark.parametrize("operator", ["dedupe", "rank"])
async def test_batch_is_rejected_except_with_match(chat, operator):
    with pytest.raises(InputError, match="requires --each or --match"):
        await getattr(chat, operator)(NAMES, "The criterion.", batch=True)


@pytest.mark.slow
def test_magics_run_operators_and_reject_invalid_combinations(kernel, provider):
    provider.default_reply = make_reply
    kernel.run("left = ['a', 'bb']\nright = ['b', 'a']\nembed = lambda texts: [['a' in t, 'b' in t] for t in texts]")
    kernel.run("%%agent --match left right --embed embed --candidates 1 -o matches\nSame.")
    kernel.run("%%agent --rank left --top 1 -o best\nThe longest.")

    assert kernel.evaluate("matches.candidates.tolist()") == [[1], [0]]
    assert kernel.evaluate("best.index.tolist()") == [1]
    assert "duplicate_of" in kernel.run("%%agent --dedupe left\nSame.").text
    assert '{"id": 1, "row": "a"}' in kernel.run("%%agent --match left right --preview\nSame.").text
    for line, message in [
        ("--match left right -o right", "would overwrite"),
        ("--rank left --dedupe left", "cannot be combined"),
        ("--rank left --schema int", "cannot be combined"),
        ("--each ''", "--each is empty"),
        ("--dedupe left --top 3", "requires --rank"),
    ]:
        assert message in kernel.try_run(f"%%agent {line}\nSame.").error
