"""What the model gets of a cell that ran in a kernel, and what a cell keeps of the model's code."""

import pytest

from tests.support.documents import make_python_call
from tests.support.provider import make_tool_call

pytestmark = pytest.mark.kernel
FIX_REPLY = "```python\npass\n```"


def test_error_that_cell_displays_without_failing_is_sent_by_fix_and_failed_trigger(saved_notebook, provider, tmp_path):
    (tmp_path / "train.py").write_text("raise MemoryError('in the script')")
    provider.default_reply = FIX_REPLY
    saved_notebook.kernel.run('%trigger cell crash "{{cell.error}}" --failed')
    sources_and_errors = [
        ("%run train.py", "MemoryError: in the script"),
        ("%%capture\n1 / 0", "ZeroDivisionError: division by zero"),
    ]
    for source, error in sources_and_errors:
        provider.requests.clear()
        saved_notebook.try_run(saved_notebook.add_and_save(source))
        saved_notebook.run(saved_notebook.add_and_save("%agent fix"))
        saved_notebook.kernel.wait_until(lambda: len(provider.requests) == 2)
        assert [error in request.last_text for request in provider.requests] == [True, True]


def test_cut_output_of_cell_trigger_is_reported_only_if_prompt_refers_to_it(kernel, provider):
    kernel.run('%trigger cell output "Output: {{cell.output}}" --failed\n%trigger cell error "{{cell.error}}" --failed')
    kernel.try_run("print('x' * 9000)\n1 / 0")
    kernel.wait_until(lambda: len(provider.requests) == 2)
    omission = "cell.output: 1,000 of 9,000 characters omitted"
    reports = {request.last_text.startswith("Output"): omission in request.last_text for request in provider.requests}
    assert reports == {True: True, False: False}


def test_fix_after_edit_of_failed_cell_says_so_and_does_not_suggest_append(saved_notebook, provider):
    provider.default_reply = FIX_REPLY
    failed_cell = saved_notebook.add_and_save("1 / 0")
    fix_cell = saved_notebook.add_and_save("%agent fix")
    saved_notebook.try_run(failed_cell)
    assert "was edited" not in saved_notebook.run(fix_cell).text
    failed_cell.source = "2 / 0"
    saved_notebook.try_run(failed_cell)
    failed_cell.source = "3 / 1"
    saved_notebook.save()
    footer = saved_notebook.run(fix_cell).text
    assert "The cell was edited after it failed" in footer
    assert "--append" not in footer


def test_settings_in_context_variables_outlast_run_python(kernel, provider):
    kernel.run("import decimal, numpy as np\nnp.set_printoptions(linewidth=60)\n%agent allow run_python")
    provider.enqueue(
        make_python_call("np.set_printoptions(precision=2)\ndecimal.setcontext(decimal.Context(5))"), "Set."
    )
    kernel.run("%%agent\nRound the output")
    settings = "np.get_printoptions()['precision'], np.get_printoptions()['linewidth'], decimal.getcontext().prec"
    assert kernel.evaluate(f"[{settings}]") == [2, 60, 5]


def test_notebook_tools_report_what_they_cut(saved_notebook, provider, tmp_path):
    (tmp_path / "train.py").write_text("raise MemoryError('in the script')")
    saved_notebook.kernel.run("%agent allow read_notebook\n%agent allow run_python")
    saved_notebook.run(saved_notebook.add_and_save("text = 'x' * 21_000\nprint(text)"))
    calls_and_omissions = [
        (make_tool_call("inspect", name="text"), "inspect: 1,019 of 21,019 characters omitted"),
        (make_tool_call("read_notebook"), "read_notebook: 21,000 characters omitted"),
        (make_tool_call("read_notebook", cells=[1]), "read_notebook: 11,350 of 21,000 characters omitted"),
        (make_python_call("print(text)"), "run_python: 11,001 characters omitted"),
    ]
    provider.enqueue(*(call for call, _ in calls_and_omissions), make_python_call("%run train.py"), "Read.")
    footer = saved_notebook.run(saved_notebook.add_and_save("%%agent --cells 1\nLook")).text
    *results, script_result = provider.requests[-1].tool_results
    for (_, omission), result in zip(calls_and_omissions, results, strict=True):
        assert omission in result
        assert omission in footer
    assert "cell 1: 17,000 of 21,000 characters omitted" in footer
    assert "MemoryError: in the script" in script_result
