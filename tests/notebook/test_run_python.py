"""The `run_python` tool: code that exits, never ends, starts tasks or fails."""

import ast
import contextlib
from pathlib import Path

import ipykernel
import pytest

from agsdk_notebook.notebook.tools.run_python import has_possible_side_effects
from tests.support.documents import make_python_call
from tests.support.waiting import wait_until


def test_kernel_survives_code_that_exits_prints_forever_or_spins(kernel, provider):
    kernel.run(
        "import asyncio\n%agent allow run_python\n"
        "async def print_forever():\n    while True: print('private'); await asyncio.sleep(0.01)\n"
        "task = asyncio.create_task(print_forever())"
    )
    sources = [
        "exit()",
        "raise SystemExit",
        "while True: print('x' * 99)",
        "await asyncio.sleep(0.1)\ntask.cancel()\nprint('tool output')",
    ]
    provider.enqueue(*map(make_python_call, sources), "Survived.")
    kernel.run("%%agent\nGo")
    exit_result, raise_result, endless_result, await_result = provider.requests[-1].tool_results
    assert "SystemExit" in exit_result
    assert "SystemExit" in raise_result
    assert "ended after printing" in endless_result
    assert len(endless_result) < 12_000
    assert await_result == "tool output"

    # An interrupt ends an infinite loop, and so does the Stop button from ipykernel 7.
    stop_functions = [kernel.interrupt]
    if ipykernel.version_info[0] >= 7:
        stop_functions.append(lambda: kernel.click("Stop"))
    for index, stop_turn in enumerate(stop_functions):
        provider.enqueue(make_python_call(f"open('spinning{index}', 'w').close()\nwhile True: pass"))
        execution = kernel.submit("%%agent\nSpin")
        wait_until(Path(f"spinning{index}").exists)
        stop_turn()
        assert kernel.wait_for_completion(execution).error.startswith("Stopped")
    assert "re: Next" in kernel.run("%%agent\nNext").text


def test_output_of_task_that_outlives_call_is_not_captured_or_truncated(kernel, provider):
    def count_printed_characters():
        return sum(execution.stream_text.count("x") for execution in kernel.executions.values())

    kernel.run("import asyncio, sys\n%agent allow run_python\nstart_event = asyncio.Event()")
    code = (
        "async def print_later():\n    await start_event.wait()\n    for _ in range(60): print('x' * 10**5)\n"
        "task = asyncio.create_task(print_later())"
    )
    provider.enqueue(make_python_call(code))
    kernel.run("%%agent\nStart it")
    kernel.run("start_event.set(); await task")
    kernel.wait_until(lambda: count_printed_characters() == 6 * 10**6)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("x = 1 / 0", False),
        ("x = [(lambda: 1 / n)() for n in (1, 0)]", False),
        ("with open('no/such'): x = 1", False),
        ("for n in 1 / 0:\n    x = 1", False),
        ("if 1 / 0:\n    x = 1", False),
        ("def f(a=1 / 0):\n    x = 1", False),
        ("user_function()", True),
        ("if user_function():\n    x = 1", True),
        ("if True: x = 1; 1 / 0", True),
        ("for n in map(int, '1x'):\n    x = n", True),
        ("while 1 / len(stack):\n    stack.pop()", True),
        ("with closing(1):\n    x = 1", True),
        ("try:\n    x = 1\nfinally:\n    1 / 0", True),
        ("match 1:\n    case 1: x = 1; 1 / 0", True),
    ],
)
def test_failed_statement_has_side_effects_only_if_its_body_or_user_function_ran(source, expected):
    variables = {"stack": [1], "closing": contextlib.closing}
    exec("def user_function(): 1 / 0", variables)
    code = compile(source, "<agent>", "exec")
    with pytest.raises((ArithmeticError, OSError, ValueError, AttributeError)) as exc_info:
        exec(code, variables)
    assert has_possible_side_effects(ast.parse(source).body[0], code, exc_info.value) == expected
