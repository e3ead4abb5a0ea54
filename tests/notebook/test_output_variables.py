"""What `-o VAR` holds after a cell is rejected, fails, or overlaps with another run."""

import threading

import pytest

from tests.support.provider import MockError, MockReply
from tests.support.waiting import wait_until

REJECTED_CELLS = {
    "misspelt reference": "%%agent --each rows -o labels\n{{row.txt}}",
    "unknown option": "%%agent --each rows -o labels --misspelt\n{{row.text}}",
    "unparsable line": "%%agent --each rows -o labels 'unclosed\n{{row.text}}",
    "conflicting options": "%%agent --each rows --code -o labels\n{{row.text}}",
    "missing key, table": "%%agent -c keyless --each rows -o labels\n{{row.text}}",
    "missing key, turn": "%%agent -c keyless -o labels\nHello",
    "exhausted budget, turn": "%%agent -c spent -o labels\nHello",
    "exhausted budget, typed turn": "%%agent -c spent --schema int -o labels\nHello",
    "exhausted budget, some rows replayed": "%%agent -c spent --each rows -o labels\n{{row.text}}",
}


@pytest.fixture
def labelled_kernel(kernel):
    """Return a kernel in which `labels` is an answer that the user has corrected, and `original` is that object."""
    kernel.run("import pandas as pd\nrows = pd.DataFrame({'text': [str(index) for index in range(1100)]})")
    kernel.run("%%agent --each rows --limit 2 -o labels\n{{row.text}}")
    kernel.run("labels.loc[0, 'answer'] = 'corrected'\noriginal = labels")
    return kernel


def test_cell_rejected_before_sending_keeps_variable(labelled_kernel, provider):
    labelled_kernel.run(f"%agent use openai/gpt-4o -c keyless --base-url {provider.url}/v1 --key-env UNSET_KEY")
    labelled_kernel.run("%%agent -c spent\nFirst")
    labelled_kernel.run("%agent budget 1 -c spent\nrows = rows[:5]")
    provider.requests.clear()
    for name, source in REJECTED_CELLS.items():
        assert not labelled_kernel.try_run(source).is_ok, name
        assert labelled_kernel.evaluate("globals().get('labels') is original"), name
    assert provider.requests == []


def test_declined_confirmation_keeps_variable_until_a_sent_request_fails(labelled_kernel, provider):
    # The user declines the cost confirmation, so no request is sent.
    execution = labelled_kernel.submit("%%agent --each rows -o labels\n{{row.text}}", cell_id="a")
    labelled_kernel.submit_form("Cancel")
    assert "labels is unchanged" in labelled_kernel.wait_for_completion(execution).text
    assert labelled_kernel.evaluate("labels is original")

    # A request is sent and fails, so the stale value is deleted.
    provider.enqueue(MockError(401))
    labelled_kernel.try_run("%%agent --each rows --limit 1 -o labels\nOther {{row.text}}")
    assert labelled_kernel.evaluate("'labels' in globals()") is False


def test_background_run_assigns_variable_after_rejected_cells_name_it(kernel, provider):
    resume_stream = threading.Event()
    provider.enqueue(MockReply([resume_stream, '{"answer": 4}']))
    kernel.run(f"%agent use openai/gpt-4o -c keyless --base-url {provider.url}/v1 --key-env UNSET_KEY")
    kernel.run("%%agent --background --schema int -o total\n2 + 2")
    assert not kernel.try_run("%%agent --schema int -o total\n{{misspelt}}").is_ok
    assert not kernel.try_run("%%agent -c keyless -o total\nHello").is_ok
    resume_stream.set()
    wait_until(lambda: kernel.evaluate("'total' in globals()"))
    assert kernel.evaluate("total") == 4


def test_assignment_code_for_union_schema_recreates_value(kernel, provider):
    provider.default_reply = '{"answer": {"size": 3}}'
    kernel.run("import pydantic\nclass Item(pydantic.BaseModel):\n    size: int")
    kernel.run("%%agent --schema Item|None -o item\nGive an item.")

    kernel.run("del item\nimport agsdk_notebook\nexec(agsdk_notebook.current().transcript.turns[-1].assignment_code)")

    assert kernel.evaluate("item == Item(size=3)")
