"""Output of a `run_python` call that blocks the kernel."""

from pathlib import Path

from tests.support.documents import make_python_call

BLOCKING_CODE = """\
import os, time
print('first', 1)
while not os.path.exists('resume'): time.sleep(0.01)
display(HTML('<b>rich</b>'))
while not os.path.exists('finish'): time.sleep(0.01)"""


def test_blocking_call_displays_code_elapsed_time_and_output_before_it_returns(saved_notebook, provider):
    provider.enqueue(make_python_call(BLOCKING_CODE), "Done.")
    kernel = saved_notebook.kernel
    kernel.run("from IPython.display import HTML\n%agent allow run_python")
    execution = saved_notebook.submit(saved_notebook.add_cell("%%agent\nGo"))
    kernel.wait_for_text("first 1")
    assert " open><summary" in kernel.widget_html
    kernel.wait_for_text("1 s")
    Path("resume").touch()
    kernel.wait_until(lambda: any("text/html" in display for display in execution.displays))
    Path("finish").touch()
    assert kernel.wait_for_completion(execution).is_ok
