"""The cells that `%%agent --code` and `%agent fix` insert when no frontend is connected."""

import pytest


def test_fix_and_code_insert_one_cell_of_valid_python_without_running_it(provider, start_kernel):
    # %agent fix inserts the corrected cell, not the code block that quotes the error.
    kernel = start_kernel()
    assert "No cell above has failed" in kernel.run("%agent fix").stream_text
    kernel.try_run('d = {"a": 1}; d["c"]')
    provider.enqueue('This:\n```python\nd["c"]\n```\nhas no key. Use:\n```python\nd = {"a": 1}; d["a"]\n```\nDone.')
    assert kernel.run("%agent fix").new_cells == ['d = {"a": 1}; d["a"]']
    assert 'd = {"a": 1}; d["c"]' in provider.requests[0].last_text
    assert "KeyError: 'c'" in provider.requests[0].last_text

    # --code inserts the Python block once, even across kernels.
    provider.default_reply = "Sure:\n```bash\npip install x\n```\n```python\n%time result = 1\n```\nEnjoy."
    assert kernel.run("%%agent --code\nWrite", cell_id="code").new_cells == ["%time result = 1"]
    assert kernel.evaluate("'result' in globals()") is False
    assert kernel.run("%%agent --code\nWrite", cell_id="code").new_cells == []
    assert start_kernel().run("%%agent --code\nWrite", cell_id="code").new_cells == []

    # A reply without valid Python is an error.
    for reply in ("```python\ndef broken(:\n```", "Which column?", "Sorry"):
        provider.enqueue(reply)
        execution = kernel.try_run("%%agent --code --again\nWrite", cell_id="code")
        assert "no Python code that parses" in execution.error
        assert execution.new_cells == []


def test_code_cell_is_inserted_once_and_reinserted_only_after_deletion(saved_notebook, provider):
    provider.default_reply = lambda request: f"```python\nprice *= {len(provider.requests) + 1}\n```"
    saved_notebook.add_cell("import random; sample = random.random(); price = 1")
    prompt_cell = saved_notebook.add_cell("%%agent --code\nDouble it: {{sample}}")
    saved_notebook.add_cell("print(price)")
    saved_notebook.save()
    (code,) = saved_notebook.run_all()[1].new_cells

    # A rerun inserts nothing, although the value of `sample` changes the request.
    assert saved_notebook.run_all()[1].new_cells == []

    # Nor does a run after the inserted cell is edited and the notebook is renamed.
    inserted_cell = saved_notebook.add_cell(f"{code}  # edited", index=2)
    saved_notebook.path = saved_notebook.path.with_name("renamed.ipynb")
    saved_notebook.save()
    saved_notebook.restart_kernel()
    assert saved_notebook.run_all()[1].new_cells == []

    # A deleted cell is inserted again from the cache.
    saved_notebook.delete_cell(inserted_cell)
    saved_notebook.save()
    request_count = len(provider.requests)
    assert len(saved_notebook.run(prompt_cell).new_cells) == 1
    assert len(provider.requests) == request_count


@pytest.mark.compatibility
def test_fix_corrects_latest_failed_cell_once(saved_notebook, provider):
    saved_notebook.try_run("older = 1 / 0")
    failing_cell = saved_notebook.add_cell(
        "%load_ext agsdk_notebook\nimport os, pandas as pd\nsales = pd.DataFrame({'price': [1 + 987653]})\n"
        "try:\n    total = sales['cost'].sum()\n"
        "except KeyError as error:\n    raise ValueError(os.urandom(4)) from error"
    )
    fixed_source = failing_cell.source.replace("cost", "price")
    provider.default_reply = (
        f"```python\nsales['cost']\n```\nfails. Use\n```python\n{fixed_source}\n```\nTry:\n```py\nprint(total)\n```"
    )
    saved_notebook.try_run(failing_cell)
    fix_cell = saved_notebook.add_and_save("%agent fix")
    assert saved_notebook.run(fix_cell).new_cells == [fixed_source]

    # The prompt has the exception chain and the variables' shapes, but no other cell and no values.
    prompt = provider.requests[-1].last_text
    assert "KeyError: 'cost'\nThat caused:" in prompt
    assert "sales: DataFrame, 1 row; 'price' int64" in prompt
    assert "older" not in prompt
    assert "987654" not in prompt

    # A second failure of the same cell inserts nothing, although the error message differs.
    saved_notebook.try_run(failing_cell)
    assert saved_notebook.run(fix_cell).new_cells == []

    # After a restart, the error comes from the saved file.
    saved_notebook.save()
    saved_notebook.restart_kernel()
    saved_notebook.run(fix_cell)
    assert "ValueError" in provider.requests[-1].last_text

    # A successful run clears the failure.
    failing_cell.source = fixed_source
    saved_notebook.run(failing_cell)
    assert "nothing to fix" in saved_notebook.run(fix_cell).stream_text


def test_fix_redacts_secret_and_ignores_failed_cell_below(saved_notebook, provider):
    failing_cell = saved_notebook.add_cell("api_key = 'Zk93hQ71xPa04'\nprnt(api_key)")
    provider.enqueue("```python\napi_key = '[secret]'\nprint(api_key)\n```")
    fix_cell_above = saved_notebook.add_cell("%agent fix", index=0)
    fix_cell_below = saved_notebook.add_and_save("%agent fix")
    saved_notebook.try_run(failing_cell)
    assert "nothing to fix" in saved_notebook.run(fix_cell_above).stream_text
    assert saved_notebook.run(fix_cell_below).new_cells == [failing_cell.source.replace("prnt", "print")]
    assert "Zk93" not in str(provider.requests[-1].body)
