"""`agsdk usage` and `%agent usage --project`, which sum the turns of all stores under a directory."""

import contextlib
import csv
import io
import json
import shutil
import sqlite3
from datetime import date, datetime
from pathlib import Path

import pandas as pd
import pytest

from agsdk_notebook import Chat, InputError, cli
from agsdk_notebook.magics import agent_line, parsers
from tests.support.provider import MockReply

FIXTURES = Path(__file__).parents[1] / "fixtures"
RELEASE_0_1 = FIXTURES / "release-0.1.0/store.db"
RELEASE_0_2 = FIXTURES / "release-0.2.0/store/store.db"

pytestmark = pytest.mark.usefixtures("provider")


def copy_store(fixture, directory=".agsdk", sql=""):
    Path(directory).mkdir(parents=True)
    path = Path(shutil.copy(fixture, directory))
    with contextlib.closing(sqlite3.connect(path)) as connection:
        connection.executescript(sql)
    return path


def sum_usage(fixture, name):
    with contextlib.closing(sqlite3.connect(f"{fixture.as_uri()}?immutable=1", uri=True)) as connection:
        return sum(json.loads(data)["usage"][name] or 0 for (data,) in connection.execute("SELECT data FROM turns"))


@pytest.fixture
def read_report(capsys):
    def run_command(*arguments):
        assert cli.main(["usage", "--csv", *arguments]) == 0
        return pd.read_csv(io.StringIO(capsys.readouterr().out))

    return run_command


def test_report_covers_the_stores_of_both_releases(read_report):
    copy_store(RELEASE_0_1, "team/old #1?/.agsdk")
    copy_store(RELEASE_0_2, "team/custom_home")
    report = read_report("team", "--by", "notebook")
    assert report.notebook.tolist() == ["analysis.ipynb", "old #1?/gemini.ipynb", "old #1?/openai.ipynb"]
    assert report.turns.tolist() == [27, 21, 21]
    for name in ("total_tokens", "cost_usd"):
        assert report[name].sum() == pytest.approx(sum_usage(RELEASE_0_1, name) + sum_usage(RELEASE_0_2, name))


@pytest.mark.parametrize("fixture", [RELEASE_0_1, RELEASE_0_2])
def test_report_does_not_modify_the_store(read_report, fixture):
    path = copy_store(fixture, sql="PRAGMA journal_mode = WAL")
    original_bytes = path.read_bytes()
    assert not read_report().empty
    assert list(path.parent.iterdir()) == [path]
    assert path.read_bytes() == original_bytes


def test_copied_store_counts_once(read_report):
    copy_store(RELEASE_0_2, "original/.agsdk")
    copy_store(RELEASE_0_2, "backup/.agsdk")
    assert read_report().turns.sum() == 27


def test_store_in_agsdk_home_is_included_only_without_a_directory(read_report, tmp_path, monkeypatch):
    copy_store(RELEASE_0_2, "home")
    Path("project").mkdir()
    monkeypatch.setenv("AGSDK_HOME", str(tmp_path / "home"))
    monkeypatch.chdir("project")
    assert read_report().turns.sum() == 27
    assert read_report(".").empty


def test_symlinked_store_directory_is_included(read_report, tmp_path):
    copy_store(RELEASE_0_2, "disk")
    Path("project").mkdir()
    Path("project/.agsdk").symlink_to(tmp_path / "disk")
    assert read_report("project").turns.sum() == 27


def test_renamed_notebook_is_reported_under_its_current_path(read_report):
    copy_store(RELEASE_0_2, sql="INSERT INTO notebooks VALUES ('renamed.ipynb', 'analysis.ipynb')")
    assert read_report("--by", "notebook").notebook.tolist() == ["renamed.ipynb"]


def test_grouping_by_trigger_separates_cells_from_triggers(read_report):
    copy_store(RELEASE_0_2)
    report = read_report("--by", "trigger").fillna({"trigger": ""})
    assert dict(zip(report.trigger, report.turns, strict=True)) == {"": 24, "alerts": 1, "check": 1, "digest": 1}


def test_date_range_includes_both_local_days(read_report):
    start_time = datetime(2026, 3, 1, 23, 59).timestamp()
    copy_store(RELEASE_0_2, sql=f"UPDATE turns SET data = json_set(data, '$.time', {start_time} + rowid % 4 * 86400)")
    report = read_report("--since", "2026-03-02", "--until", "2026-03-03", "--by", "month,day")
    assert report[["month", "day"]].to_numpy().tolist() == [["2026-03", "2026-03-02"], ["2026-03", "2026-03-03"]]


def test_text_report_ends_with_the_total(capsys):
    copy_store(RELEASE_0_1)
    assert cli.main(["usage"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert lines[0].split()[:4] == ["MONTH", "NOTEBOOK", "TURNS", "TOKENS"]
    assert lines[-1].split()[:3] == ["total", "42", f"{sum_usage(RELEASE_0_1, 'total_tokens'):,}"]


@pytest.mark.parametrize(
    ("sql", "message"),
    [("PRAGMA user_version = 99", "from a newer"), ("UPDATE turns SET data = '{'", "malformed JSON")],
)
def test_unreadable_store_is_named_and_the_others_are_reported(capsys, sql, message):
    path = copy_store(RELEASE_0_1, "bad/.agsdk", sql)
    copy_store(RELEASE_0_2, "good/.agsdk")
    assert cli.main(["usage"]) == 1
    output = capsys.readouterr()
    assert "good/analysis.ipynb" in output.out
    assert str(path) in output.err
    assert message in output.err


def test_files_of_other_programs_are_ignored(read_report):
    copy_store(RELEASE_0_1, "other", "PRAGMA application_id = 7")
    Path("store.db").write_text("This text file is not a SQLite database.")
    assert read_report().empty


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("=1+1", "'=1+1"),
        ("+1", "'+1"),
        ("-1", "'-1"),
        ("@SUM(A1)", "'@SUM(A1)"),
        (" =1", "' =1"),
        ("a;=1", "a;'=1"),
        ("a\r=1", "a\n'=1"),
        ("a,=1", "a,=1"),
        ("a-b", "a-b"),
    ],
)
async def test_csv_escapes_names_that_are_formulas(session, name, expected):
    chat = Chat(name=name, workspace=session.workspace)
    await chat.ask("Hello")
    [row] = csv.DictReader(io.StringIO(chat.usage_frame(project=True, by="chat", csv=True)))
    assert row["chat"] == expected


async def test_project_frame_of_an_open_store_equals_the_total(chat):
    await chat.ask("First")
    await chat.ask("Second", model="openai/unlisted")
    frame = chat.usage_frame(project=True, by=["notebook"], since=date(2020, 1, 1))
    pd.testing.assert_frame_equal(frame.drop(columns="notebook"), chat.usage_frame(total=True))


async def test_project_frame_warns_of_an_unreadable_store(chat):
    copy_store(RELEASE_0_1, "bad/.agsdk", "PRAGMA user_version = 99")
    with pytest.warns(UserWarning, match="The usage is incomplete"):
        chat.usage_frame(project=True)


async def test_magic_passes_the_project_options(session):
    copy_store(RELEASE_0_1, "old/.agsdk")
    options = parsers.get_agent_line_parser().parse_line("usage --project old --by notebook --since 2020-01-01")
    assert agent_line.run_magic(session, options, None).notebook.tolist() == ["gemini.ipynb", "openai.ipynb"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"by": "modle"}, "--by has no field 'modle'"),
        ({"since": "01/02/2027"}, "--since must be a date"),
        ({"since": "2027-02-01", "until": "2027-01-01"}, "is after --until"),
        ({"directory": "missing"}, "is not a directory"),
        ({"total": True}, "--total does not apply"),
        ({"project": False, "by": "day"}, "require --project"),
    ],
)
async def test_invalid_option_is_rejected(chat, options, message):
    with pytest.raises(InputError, match=message):
        chat.usage_frame(**{"project": True} | options)


async def test_stored_usage_equals_the_usage_in_memory(chat, provider):
    provider.enqueue("Counted", MockReply("Uncounted", usage=None))
    turns = [await chat.ask("First"), await chat.ask("Second")]
    assert [stored.usage for stored in chat.workspace.history.iterate_turn_usages()] == [turn.usage for turn in turns]
    pd.testing.assert_frame_equal(chat.usage_frame(all=True).drop(columns="chat"), chat.usage_frame())
