"""What `read_notebook`, `inspect` and `--cells` send to the model when no frontend is connected."""

import os
import shutil
import time

import nbformat
import pytest

from agsdk_notebook.providers import tokens
from tests.support.documents import IMPORTS_SOURCE
from tests.support.provider import MockReply, make_tool_call

READ_OUTLINE_CALL = make_tool_call("read_notebook")


def run_tool_calls(saved_notebook, provider, *replies):
    """Run the tool calls of `replies` in one step of a new cell. Return the execution and the tool results."""
    provider.enqueue(MockReply(tool_calls=[call for reply in replies for call in reply.tool_calls]), "Read.")
    saved_notebook.kernel.run("%agent allow read_notebook")
    execution = saved_notebook.run(saved_notebook.add_and_save("%%agent\nLook"))
    return execution, provider.requests[-1].tool_results[-len(replies) :]


def make_inspect_calls(*names):
    return [make_tool_call("inspect", name=name) for name in names]


def test_tools_return_outline_full_cells_and_variables(saved_notebook, provider):
    saved_notebook.add_cell("# Sales\n![logo](data:image/png;base64,AAAA)", "markdown")
    saved_notebook.run(IMPORTS_SOURCE + "sales = pd.DataFrame({'region': ['N', 'S'], 'price': [1.5, 2.5]})\nsales")
    saved_notebook.kernel.run("orders = pd.DataFrame({'id': [1, 2, 2]})")
    saved_notebook.run("import os\nos.environ['DB_PASSWORD'] = 'hunter2hunter2'\nprint(os.environ['DB_PASSWORD'])")
    saved_notebook.run("for n in range(300): print('line', n)\nplt.plot([1, 2]); display(Markdown('**Bold** claim'))")
    saved_notebook.try_run("sales['cost']")
    saved_notebook.save()
    execution, results = run_tool_calls(
        saved_notebook,
        provider,
        READ_OUTLINE_CALL,
        make_tool_call("read_notebook", cells=[4, 5]),
        make_tool_call("read_notebook", cells=[99]),
        *make_inspect_calls("sales.price", "orders", "os.environ", "In", "sales.__class__", "len(sales)", "slaes"),
    )
    outline, full_cells, out_of_range_result, price_result, orders_result, *rejected_results = results

    # The outline truncates long outputs.
    assert "[cell 1, markdown]\n# Sales\n![logo](left-out-1)\n[cell 2, code]" in outline
    assert "[output]\n| region | price\n0 | N | 1.5" in outline
    assert "sales: DataFrame, 2 rows; 'region' " in outline
    assert "KeyError: 'cost'" in outline
    assert "Of 1 cell a part is left out" in outline
    assert "line 299" not in outline

    # Cells requested by number are complete.
    assert "line 299" in full_cells
    assert "**Bold** claim\n[a plot]" in full_cells
    assert "Traceback" in full_cells
    assert "There is no cell 99" in out_of_range_result

    # inspect accepts only the user's variables and their public attributes.
    assert price_result.endswith("price\n1.5\n2.5")
    assert orders_result.endswith("Distinct values in its 3 rows: id 2")
    for result in rejected_results:
        assert result.startswith("Error")
    assert "Did you mean 'sales'" in rejected_results[-1]

    # The request has the plot and no secret, and the footer names the source of the cells.
    request_body = str(provider.requests[-1].body)
    assert request_body.count("iVBORw0KGgo") == 1
    assert "hunter2" not in request_body
    assert "JupyterLab is not connected, so the saved file was read (" in execution.text
    for tool_name in ("read_notebook", "edit_cell", "run_python"):
        assert tool_name in provider.requests[0].system_prompt


def test_turn_that_read_notebook_replays_after_restart_and_in_another_directory(saved_notebook, provider, tmp_path):
    # These outputs vary between runs: timings, paths, memory addresses and process ids.
    saved_notebook.run("%%time\nimport os, sys, warnings\nprint(os.getcwd(), object(), os.path.abspath('data.csv'))")
    saved_notebook.run(
        "warnings.warn('careful')\nfor n in range(3): print(os.getpid() if n < 2 else 'done', end='\\r')\ndel n\n6 * 7"
    )
    saved_notebook.run("%%agent\nFirst")
    saved_notebook.run("%agent usage")
    provider.enqueue(READ_OUTLINE_CALL, make_tool_call("read_notebook", cells=[1, 2, 3, 4]), "Seen.")
    execution = saved_notebook.submit(saved_notebook.add_and_save("%%agent --cells 1\nWhat is here?"))
    saved_notebook.kernel.wait_for_text("outputs and the values of all your variables may be sent to openai/gpt-4o")
    saved_notebook.kernel.submit_form("Approve")
    assert saved_notebook.kernel.wait_for_completion(execution).is_ok
    assert f"{tmp_path} <object object at 0x" in provider.requests[-1].tool_results[0]
    assert "re: First" in provider.requests[-1].tool_results[0]
    saved_notebook.save()
    saved_notebook.kernel.close()
    request_count = len(provider.requests)

    # Replay in a new kernel.
    saved_notebook.restart_kernel()
    assert "no tokens spent" in saved_notebook.run(saved_notebook.cells[-1]).text
    saved_notebook.kernel.close()

    # Replay in a copy of the directory.
    copied_directory = tmp_path.with_name(f"{tmp_path.name} moved")
    shutil.copytree(tmp_path, copied_directory)
    saved_notebook.path = copied_directory / "work.ipynb"
    saved_notebook.restart_kernel()
    saved_notebook.kernel.run(f"%cd '{copied_directory}'\n1\n2")
    assert "no tokens spent" in saved_notebook.run_all()[-1].text
    assert len(provider.requests) == request_count


@pytest.mark.parametrize(("cell_count", "token_limit"), [(30, 4000), (300, 12_000), (3000, 12_000)])
def test_outline_stays_under_token_limit_and_reports_omissions(saved_notebook, provider, cell_count, token_limit):
    output = nbformat.v4.new_output("stream", text="0.123456 7890.12\n" * 200)
    for index in range(cell_count):
        cell = saved_notebook.add_cell(
            "\n".join(f"total_{index}_{n} = frame.groupby('region').price.sum() * {n}" for n in range(25))
        )
        cell.outputs = [output]
    saved_notebook.save()
    _, (outline,) = run_tool_calls(saved_notebook, provider, READ_OUTLINE_CALL)
    assert tokens.estimate_text_tokens(outline) < token_limit
    assert "characters left out" not in outline
    assert f"[cell {cell_count}, code]" in outline
    assert "a part is left out" in outline
    assert ("are left out" in outline) == ("[cell 1, code]" not in outline)


def test_cells_option_merges_saved_file_with_cells_run_since(saved_notebook, provider):
    saved_notebook.run(
        IMPORTS_SOURCE + "display(Markdown('**note**'), HTML('<table><tr><td>a<td>1</table><script>x</script>'))"
    )
    saved_notebook.add_cell("The price is in cents.", "markdown")
    saved_notebook.run("%%agent\nSkipped")
    array_cell = saved_notebook.add_cell("")
    prompt_cell = saved_notebook.add_and_save("%%agent --cells all\nWell?")
    os.utime(saved_notebook.path, (time.time(), time.time() - 600))
    saved_notebook.restart_kernel()
    array_cell.source = "import numpy as np; np.set_printoptions(precision=2, suppress=True)\nnp.array([0.004, 1])"
    saved_notebook.run(array_cell)
    execution = saved_notebook.run(prompt_cell)

    prompt = provider.requests[-1].last_text
    assert "**note**\n" in prompt
    assert "`cell 2` (markdown):\n```\nThe price is in cents." in prompt
    assert "0.004" in prompt.partition("# Output:\narray")[2]
    assert "Skipped" not in prompt
    assert "object>" not in prompt
    assert "3 cells, from 1 to 4" in execution.text
    assert "the saved file was read (10 minutes old)" in execution.text

    # Any other value than a count or "all" is rejected.
    assert "must be a positive integer or 'all'" in saved_notebook.try_run("%%agent --cells some\nHi").error


def test_tools_redact_keys_keep_paths_in_data_and_run_no_property(saved_notebook, provider):
    api_key = "sk-proj-" + "a1B2" * 15
    saved_notebook.run(f"import pandas as pd\napi_key = '{api_key}'\nconfig = dict(password='p4ss-w0rd-99')")
    saved_notebook.run("pd.DataFrame({'page': ['/home/offers', '/content/pricing'], 'copy': api_key})")
    saved_notebook.run("class Job:\n    @property\n    def start(self): started.append(1)\njob = Job()\nstarted = []")
    _, results = run_tool_calls(
        saved_notebook, provider, READ_OUTLINE_CALL, *make_inspect_calls("api_key", "config", "job.start")
    )
    assert "a1B2" not in "".join(results)
    assert "p4ss" not in "".join(results)
    assert "/home/offers" in results[0]
    assert "is a property" in results[-1]
    assert saved_notebook.kernel.evaluate("started") == []


def test_secrets_are_redacted_in_sources_variables_and_attached_notebook(saved_notebook, provider):
    secret = "Zk93hQ71xPa04"
    saved_notebook.run(
        "import types\n"
        f"config = {{'db': {{'password': '1{secret}'[:99]}}}}\n"
        f"url = len('postgresql://ana:2{secret}@db')\n"
        f"odbc = len('DRIVER={{ODBC Driver 18}};PWD=3{secret}')\n"
        f"headers = len({{'Authorization': 'Bearer 4{secret}'}})\n"
        f"holder = types.SimpleNamespace(token='5{secret}'[:99])\n"
        "user = 'ana'\nlen(f'db://{user}:{user}@db')"
    )
    saved_notebook.save()
    inspect_calls = make_inspect_calls("config", "config['db']['password']", "holder.token")
    _, results = run_tool_calls(saved_notebook, provider, READ_OUTLINE_CALL, *inspect_calls)
    for result in results:
        assert "[secret]" in result
    assert "{user}:{user}@" in results[0]
    saved_notebook.run("%%agent -c other -a work.ipynb\nAnd this?")
    assert secret not in str([request.body for request in provider.requests])


def test_unsaved_prompt_cell_sends_no_cell_until_notebook_is_saved(saved_notebook, provider):
    saved_notebook.run("above = 1")
    saved_notebook.try_run("below = 2\n1 / 0")
    saved_notebook.save()
    saved_notebook.kernel.run("%agent allow read_notebook")
    for source in ("%%agent --cells all\nExplain", "%agent fix"):
        assert "Save the notebook" in saved_notebook.try_run(saved_notebook.add_cell(source, index=1)).error
    prompt_cell = saved_notebook.add_cell("%%agent\nLook", index=1)
    provider.enqueue(READ_OUTLINE_CALL, make_tool_call("read_notebook", cells=[2]), "Nothing was read.")
    assert "Save the notebook" in saved_notebook.run(prompt_cell).text
    assert "above = 1" not in str(provider.requests[-1].body)

    saved_notebook.save()
    provider.enqueue(READ_OUTLINE_CALL, "Read.")
    saved_notebook.run(prompt_cell)
    assert "above = 1" in provider.requests[-1].last_text
    assert "below = 2" not in str([request.body for request in provider.requests])


def test_rerun_without_cell_ids_keeps_its_saved_position(saved_notebook, provider):
    saved_notebook.add_cell("above = 1")
    prompt_cell = saved_notebook.add_cell("%%agent --cells all\nExplain")
    cell_below = saved_notebook.add_cell("below = 2\n1 / 0")
    saved_notebook.add_cell("%agent fix", index=1)
    saved_notebook.save()
    saved_notebook.kernel.try_run(cell_below.source)
    for _ in range(2):
        saved_notebook.kernel.run(prompt_cell.source)
    assert "nothing to fix" in saved_notebook.kernel.run("%agent fix").stream_text
    assert "above = 1" in provider.requests[-1].last_text
    assert "below = 2" not in str([request.body for request in provider.requests])
