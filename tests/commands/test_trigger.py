"""`agsdk trigger list` and `agsdk trigger test`, with no webhook secret or Slack token set."""

import json
import re
from pathlib import Path

import pytest

from tests.support.kernels import run_cli

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("provider")]

TRIGGER_ENTRIES = [
    {"name": "yearly", "type": "cron", "schedule": "0 0 1 1 *", "prompt": "Report"},
    {"name": "issue", "type": "webhook", "path": "/issue", "secret": "${HOOK_SECRET}", "prompt": "Triage {{body.n}}"},
    {"name": "robot", "type": "reaction", "emoji": "robot_face", "channels": ["C1"], "prompt": "{{message.text}}"},
]


@pytest.fixture(autouse=True)
def trigger_file(isolated_environment):
    Path("sandstorm.json").write_text(json.dumps({"triggers": TRIGGER_ENTRIES}))


def test_list_prints_details_of_each_trigger():
    stdout = run_cli("trigger", "list").stdout
    assert re.search(r"yearly +cron .*next \d{4}-01-01 00:00 UTC", stdout)
    assert "POST /issue (secret missing: HOOK_SECRET is not set)" in stdout
    assert ":robot_face: in C1" in stdout


@pytest.mark.parametrize(
    ("name", "data", "expected_stdout"),
    [("issue", '{"n": 7}', "re: Triage 7\n"), ("robot", '{"text": "Hi"}', "re: Hi\n")],
    ids=["webhook", "reaction"],
)
def test_test_command_prints_reply_for_data(name, data, expected_stdout):
    assert run_cli("trigger", "test", name, "--data", data).stdout == expected_stdout


def test_test_command_with_unknown_name_fails_and_lists_triggers():
    result = run_cli("trigger", "test", "nothing")
    assert result.returncode == 1
    assert result.stderr == "agsdk: There is no trigger 'nothing'. Defined triggers: yearly, issue, robot.\n"
