"""`agsdk freeze`, which converts a notebook to one that runs without this package."""

import contextlib

import nbformat
import pytest

from agsdk_notebook import InputError, cli, freeze
from tests.support.documents import IMPORTS_SOURCE, UNINSTALL, make_python_call
from tests.support.kernels import KernelDriver
from tests.support.provider import MockReply, make_tool_call


def run_frozen_notebook(directory):
    """Run plain.ipynb in a kernel that cannot import this package, and return what its last code cell prints."""
    with contextlib.closing(KernelDriver(directory)) as kernel:
        kernel.run(UNINSTALL)
        cells = nbformat.read(directory / "plain.ipynb", 4).cells
        executions = [kernel.run(cell.source) for cell in cells if cell.cell_type == "code"]
    return executions[-1].stream_text


def test_frozen_notebook_prints_same_results_without_package(saved_notebook, provider, tmp_path):
    saved_notebook.add_cell("%load_ext agsdk_notebook\n%agent allow read_notebook")
    saved_notebook.add_cell(
        f"{IMPORTS_SOURCE}\nimport dataclasses, pydantic\nsteps = []\ndef add_note(text: str): steps.append(text)\n"
        "class Summary(pydantic.BaseModel):\n    total: float\n"
        "orders = pd.DataFrame({'id': [1, 2, 2], 'price': [1.0, 2.0, 2.0]})\nif True:\n    %agent tools add add_note\n"
        "usage = '''\n%agent stays\n'''"
    )
    saved_notebook.run_all()
    provider.enqueue(
        MockReply(
            "First I clean. <img src=x>",
            tool_calls=[("run_python", {"code": "clean = orders.drop_duplicates()\nsteps.append('clean')\nclean"})],
        ),
        make_python_call("steps.append('denied')"),
        make_python_call(
            "steps.append('half'); joined = clean.merge(clean, on='id'); joined['none']\nsteps.append('never')"
        ),
        make_python_call("for n in (1, 0): steps.append(1 // n)"),
        make_tool_call("add_note", text="noted"),
        make_tool_call("read_notebook"),
        make_python_call("joined.plot(); print(len(joined))"),
        "Two rows.",
        '{"total": 3}',
    )

    # Without a frontend, --keep inserts no cell and suggests `agsdk freeze`.
    keep_execution = saved_notebook.submit(saved_notebook.add_cell("%%agent --keep -o answer\nClean, join and plot"))
    for label in ("Approve", "Deny", "Approve all in this turn"):
        saved_notebook.kernel.submit_form(label)
    assert "agsdk freeze work.ipynb" in saved_notebook.kernel.wait_for_completion(keep_execution).stream_text
    assert keep_execution.new_cells == []
    saved_notebook.run("%%agent --schema Summary -o summary\nTotal?")
    saved_notebook.run("%%agent --preview\nNothing")
    original_output = saved_notebook.run(
        "print(steps, joined.price_x.sum(), answer.text[-9:], str(answer)[:5], summary.total, usage)"
    ).stream_text
    assert original_output.startswith("['clean', 'half', 1, 'noted'] 3.0 Two rows. First 3.0")
    saved_notebook.save()

    # The frozen notebook has ordinary cells, with the steps' outputs.
    assert cli.main(["freeze", "work.ipynb", "-o", "plain.ipynb"]) == 0
    frozen_notebook = nbformat.read("plain.ipynb", 4)
    nbformat.validate(frozen_notebook)
    cells = frozen_notebook.cells
    assert "".join(cell.cell_type[0] for cell in cells) == "cmcccccmcmcc"
    assert cells[1].source.startswith("> Clean, join and plot\n\nFirst I clean. &lt;img")
    assert [output.output_type for output in cells[2].outputs] == ["execute_result"]
    assert [output.output_type for output in cells[6].outputs] == ["stream", "display_data"]
    assert "agsdk" not in nbformat.writes(frozen_notebook)
    assert run_frozen_notebook(tmp_path) == original_output


def test_frozen_notebook_applies_failed_steps_and_validators_exactly_once(saved_notebook, provider, tmp_path):
    saved_notebook.run(
        "%agent allow run_python\nimport os, pydantic\nprices = [100]\n"
        "class Answer(pydantic.BaseModel):\n    rate: float\n"
        "    @pydantic.field_validator('rate')\n    def to_fraction(cls, percent): return percent / 100"
    )
    with_statement = "with open('out/log', 'w'):\n    prices[0] *= 3"
    provider.enqueue(
        make_python_call("def clean():\n    prices[0] /= 2\n    prices[1]\nclean()"),
        make_python_call(with_statement),
        make_python_call(f"os.makedirs('out', exist_ok=True)\n{with_statement}"),
        "Done.",
        '{"rate": 25}',
    )
    saved_notebook.run("%%agent -o answer\nClean")
    saved_notebook.run("%%agent --schema Answer -o growth\nGrowth in percent?")
    assert saved_notebook.run("print(prices, growth.rate)").stream_text == "[150.0] 0.25\n"
    saved_notebook.save()
    freeze(saved_notebook.path, "plain.ipynb")
    assert run_frozen_notebook(tmp_path) == "[150.0] 0.25\n"


def test_freeze_reports_every_unconvertible_cell_and_writes_nothing(saved_notebook, provider, tmp_path):
    provider.enqueue(make_tool_call("move", to={"x": 1}), "Moved.")
    saved_notebook.run(
        "import pydantic\nclass To(pydantic.BaseModel):\n    x: int\ndef move(to: To): pass\n%agent tools add move"
    )
    for source in ("%%agent\nMove", "%%agent -o turn\nHi", "turn.usage", "rows = [1]", "%%agent --each rows\n{{row}}"):
        saved_notebook.run(source)
    for source in (
        "%%agent\nNever run",
        "usage = %agent usage",
        "%trigger every t 1h Hi",
        "from agsdk_notebook import show",
    ):
        saved_notebook.add_cell(source)
    saved_notebook.save()
    with pytest.raises(InputError) as exc_info:
        freeze(saved_notebook.path, "plain.ipynb")
    expected_reasons = [
        "called move",
        "uses turn.usage",
        "does not store a table job's results",
        "no record of a turn",
        "usage is assigned from %agent",
        "a trigger",
        "from Python",
    ]
    for expected_reason, line in zip(expected_reasons, str(exc_info.value).splitlines()[1:], strict=True):
        assert expected_reason in line
    assert not (tmp_path / "plain.ipynb").exists()

    # The input notebook is never overwritten.
    with pytest.raises(InputError, match="would be lost"):
        freeze(saved_notebook.path, "./work.ipynb")


def test_freeze_rejects_code_with_secret_and_prompt_edited_after_run(saved_notebook, provider, tmp_path):
    (tmp_path / ".env").write_text("DB_PASSWORD=sales2024")
    provider.enqueue(make_python_call("column = 'sales2024'"), "Done.")
    saved_notebook.run("%agent allow run_python")
    saved_notebook.run("%%agent\nPick")
    saved_notebook.run("%%agent\nDouble x")
    saved_notebook.cells[-1].source = "%%agent\nHalve x"
    saved_notebook.save()
    with pytest.raises(InputError, match=r"(?s)its code contains a secret.*question has changed"):
        freeze(saved_notebook.path, "plain.ipynb")
