"""The store, the record file and the notebook that release 0.2.0 wrote, opened by the current code."""

import contextlib
import json
import shutil
import sqlite3
from pathlib import Path

import nbformat
import pytest

from agsdk_notebook.providers.serialization import decode_model, encode_model
from agsdk_notebook.store import history, serialization
from agsdk_notebook.store.record_schema import RecordLine, RequestFingerprint
from tests.support import release_0_2
from tests.support.forms import approve_forms
from tests.support.provider import MockError, serve_on_fixed_port
from tests.support.receivers import NotificationReceiver
from tests.support.release_0_2 import NOTEBOOK

FIXTURE = Path(__file__).parents[1] / "fixtures" / "release-0.2.0"
EXPECTED = json.loads((FIXTURE / "expected.json").read_text())
#: The form for consent to read shows no code.
CONSENT_FORM = ""


@pytest.fixture
def store_provider(monkeypatch):
    """Copy the release's store, and serve the provider at the URL that its keys contain."""
    shutil.copytree(FIXTURE / "store", ".agsdk")
    with serve_on_fixed_port(release_0_2.PORT) as server:
        server.default_reply = release_0_2.get_reply
        for name, value in server.environment.items():
            monkeypatch.setenv(name, value)
        yield server


@pytest.fixture
def cells():
    shutil.copy(FIXTURE / NOTEBOOK, NOTEBOOK)
    return nbformat.read(NOTEBOOK, 4).cells


def run_all(kernel, cells):
    """Run `cells` and approve every form. Return the results, and the cell id and the code of each form."""
    forms = []

    def handle_forms(cell_id, execution):
        forms.extend((cell_id, form["code"]) for form in approve_forms(kernel, execution))

    return release_0_2.run_all(kernel, cells, handle_forms), forms


def select_data(sql):
    uri = f"{(FIXTURE / 'store' / 'store.db').as_uri()}?immutable=1"
    with contextlib.closing(sqlite3.connect(uri, uri=True)) as database:
        rows = [json.loads(text) for (text,) in database.execute(sql) if text]
    assert rows
    return rows


@pytest.mark.xdist_group("fixed port")
def test_run_all_from_store_asks_only_for_unsigned_approvals_and_makes_no_request(store_provider, cells, start_kernel):
    results, forms = run_all(start_kernel(notebook=NOTEBOOK), cells)
    assert store_provider.requests == []
    assert results == EXPECTED["store"]
    assert forms == [("read", CONSENT_FORM), ("approved", "log.append('approved')"), ("edited", "log.append('edited')")]


def test_run_all_from_record_file_makes_no_request_and_leaves_the_file_unchanged(provider, cells, start_kernel):
    record_file = Path(shutil.copy(FIXTURE / "answers.jsonl", "answers.jsonl"))
    shared_cells = [cell for cell in cells if release_0_2.STORE_ONLY not in cell.metadata.tags]
    nbformat.write(nbformat.v4.new_notebook(cells=shared_cells), NOTEBOOK)
    kernel = start_kernel(notebook=NOTEBOOK)
    kernel.run("%agent record answers.jsonl")
    results, forms = run_all(kernel, shared_cells)
    assert provider.requests == []
    assert results == EXPECTED["record"]
    assert forms == [("read", CONSENT_FORM), ("approved", "log.append('approved')")]
    assert record_file.read_bytes() == (FIXTURE / "answers.jsonl").read_bytes()


def test_resumed_chats_and_runs_have_the_released_values(provider, start_kernel):
    shutil.copytree(FIXTURE / "store", ".agsdk")
    kernel = start_kernel(notebook=NOTEBOOK)
    assert_contains(release_0_2.read_runs(kernel), EXPECTED["runs"])
    assert_contains(release_0_2.read_history(kernel), EXPECTED["history"])


def assert_contains(actual, expected):
    """Assert equality, except that a dict in `actual` may have more keys, such as a new DataFrame column."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_contains(actual[key], value)
    elif isinstance(expected, list):
        for actual_item, expected_item in zip(actual, expected, strict=True):
            assert_contains(actual_item, expected_item)
    else:
        assert actual == expected


def test_triggers_continue_from_the_stored_state(provider, start_kernel):
    shutil.copytree(FIXTURE / "store", ".agsdk")
    Path("data").mkdir()
    provider.default_reply = release_0_2.get_reply
    with contextlib.closing(NotificationReceiver()) as receiver:
        kernel = start_kernel(notebook=NOTEBOOK, HOOK_URL=receiver.target_url)

        def get_statuses(name):
            return [run["status"] for run in release_0_2.read_runs(kernel) if run["trigger"] == name]

        def get_messages(name):
            return [
                notification["message"]
                for notification in receiver.notifications
                if notification["title"].startswith(name)
            ]

        kernel.run(release_0_2.TRIGGERS)
        # The queued notification is sent with no model request, and then the queued event runs.
        kernel.wait_until(lambda: get_messages("digest") == ["re: Digest 1", "re: Digest 2"])
        # The watch's baseline has a file that no longer exists.
        kernel.wait_until(lambda: get_statuses("drop") == ["done"])
        assert sorted(request.last_text for request in provider.requests) == ["Changed: deleted", "Digest 2"]

        # The alert is already raised, so only its resolution is delivered.
        for level in ("high", "low"):
            release_0_2.post_event(kernel, "alerts", {"level": level}, EXPECTED["secret"])
        [resolution] = kernel.wait_until(lambda: get_messages("alerts"))
        assert resolution.endswith("\n\nLevel low")

        # The failure's cause was already reported, so only the recovery is delivered.
        provider.enqueue(MockError(400, "Bad request."))
        kernel.run("%trigger retry check")
        kernel.wait_until(lambda: not provider.reply_queue and get_statuses("check") == ["failed"])
        kernel.run("%trigger retry check")
        kernel.wait_until(lambda: "re: Check {'rows': 12}" in get_messages("check"))
        assert len(get_messages("check")) == 2, "expected the recovery notice and the reply"
        assert kernel.evaluate("calls") == [], "the stored result of --call was not used"


def test_freeze_reads_the_released_notebook_metadata():
    assert release_0_2.freeze_notebook(FIXTURE / NOTEBOOK) == EXPECTED["frozen"]


@pytest.mark.parametrize(
    ("sql", "decode", "encode"),
    [
        ("SELECT json_remove(data, '$.in_context') FROM turns", serialization.decode_turn, serialization.encode_turn),
        (
            "SELECT json_remove(data, '$.made', '$.question') FROM replies",
            serialization.decode_reply,
            serialization.encode_reply,
        ),
        (
            "SELECT json_extract(data, '$.question[2]') FROM replies",
            RequestFingerprint.model_validate,
            RequestFingerprint.to_json,
        ),
        ("SELECT json_extract(data, '$.settings.model') FROM conversations", decode_model, encode_model),
        ("SELECT data FROM cells", history.decode_cell_turns, history.encode_cell_turns),
    ],
    ids=["turn", "reply", "fingerprint", "model", "cell"],
)
def test_stored_row_is_serialized_to_the_same_json(sql, decode, encode):
    for data in select_data(sql):
        assert json.dumps(encode(decode(data))) == json.dumps(data)


def test_record_file_line_is_serialized_to_the_same_text():
    for text in (FIXTURE / "answers.jsonl").read_text().splitlines():
        assert RecordLine.model_validate_json(text).to_json_line() == text
