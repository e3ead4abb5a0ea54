"""The outputs of tool calls, as displayed to the user and as sent to the model."""

from dataclasses import dataclass

import pytest

from tests.support.documents import IMPORTS_SOURCE, make_python_call
from tests.support.kernels import Execution
from tests.support.provider import make_tool_call

PNG_BASE64_PREFIX = "iVBORw0KGgo"


@dataclass
class CallResult:
    #: The tool result that the model received.
    text: str
    sent_image_count: int
    #: The MIME bundles that the call displayed.
    mime_bundles: list
    execution: Execution


@pytest.fixture
def run_python(kernel, provider):
    """Return a function that makes the model run `code` in an empty chat, and returns a `CallResult`."""
    kernel.run(f"{IMPORTS_SOURCE}\n%agent allow run_python")

    def run_code(code, *, answer="Done."):
        provider.enqueue(make_python_call(code), answer)
        execution = kernel.run("%agent reset\nget_ipython().run_cell_magic('agent', '--again', 'Go')")
        mime_bundles = [
            output["data"] for output in execution.outputs if output.get("metadata", {}).get("agsdk", {}).get("was")
        ]
        request = provider.requests[-1]
        return CallResult(request.tool_results[-1], str(request.body).count(PNG_BASE64_PREFIX), mime_bundles, execution)

    return run_code


def test_rich_outputs_keep_mime_types_and_order(run_python):
    result = run_python(
        "import plotly.express as px\nprint('Regions')\n"
        "display(Markdown('**Bold**'), HTML('<style>p {}</style><table><tr><th>a<td>1</td><td>2</table>'))\n"
        "display(SVG('<svg xmlns=\"http://www.w3.org/2000/svg\"><text>label</text></svg>'))\n"
        "px.bar(x=['n', 's'], y=np.array([3.5, 4]), title='Sales').show()\npd.DataFrame({'a': [1]})",
        answer="<script>alert(1)</script>",
    )
    assert result.text.startswith("Regions\n**Bold**\n")
    for expected_text in ("1 | 2", ">label<", "'y': [3.5, 4.0]", "'Sales'", "dtypes: a: int64"):
        assert expected_text in result.text
    for unexpected_text in ("object>", "p {}", "template"):
        assert unexpected_text not in result.text
    assert [sorted(bundle.keys() - {"text/plain"}) for bundle in result.mime_bundles] == [
        [],
        ["text/markdown"],
        ["text/html"],
        ["image/svg+xml"],
        ["application/vnd.plotly.v1+json"],
        ["text/html"],
    ]
    assert "&lt;script" in result.execution.outputs[-2]["data"]["text/markdown"]


def test_each_plot_is_displayed_once_and_at_most_20_are_sent(run_python):
    for code, expected_sent_count, expected_displayed_count in [
        ("for n in range(6): plt.plot([0, n]); plt.show()", 6, 6),
        ("pd.DataFrame({'a': [1, 2], 'b': [3, 4]}).hist()", 1, 1),
        ("plt.plot([1, 2])", 1, 1),
        ("figure, _ = plt.subplots(); plt.close(figure)\nfigure", 1, 1),
        ("for n in range(3): clear_output(wait=True); plt.plot([0, n]); plt.show()", 1, 1),
        ("for n in range(22): plt.figure(figsize=(1, 1)); plt.title(n); plt.show()", 20, 22),
    ]:
        result = run_python(code)
        assert result.sent_image_count == expected_sent_count, code
        assert sum("image/png" in bundle for bundle in result.mime_bundles) == expected_displayed_count, code
    assert "2 more plots, left out" in result.text


def test_writelines_output_reaches_model(run_python):
    result = run_python("import sys\nsys.stdout.writelines(['first line\\n', 'second line'])")
    assert "first line\nsecond line" in result.text


def test_subprocess_output_and_exceptions_are_captured_without_leaking_descriptors(run_python, kernel):
    # The output of subprocesses is captured in order.
    result = run_python(
        "import multiprocessing, os, subprocess\nprint('one')\nsubprocess.run(['echo', 'two'])\n"
        "os.system('echo three >&2')\nprint('four')\n!echo five\n"
        "child = multiprocessing.get_context('fork').Process(target=print, args=['six']); child.start(); child.join()"
    )
    expected_words = ["one", "two", "three", "four", "five", "six"]
    assert [word for word in result.text.split() if word in expected_words] == expected_words

    # A failed call whose output starts with "Denied" is not labelled as denied.
    result = run_python("print('Denied claims: 3')\nraise ValueError('bad') from KeyError('why')")
    assert "· failed" in result.execution.markdown
    assert "· denied" not in result.execution.markdown
    assert "KeyError: 'why'\nThat caused:" in result.text

    # Each call closes its pipes.
    descriptor_count_expression = "len(__import__('os').listdir('/proc/self/fd'))"
    initial_descriptor_count = kernel.evaluate(descriptor_count_expression)
    for _ in range(5):
        run_python("pass")
    assert kernel.evaluate(descriptor_count_expression) <= initial_descriptor_count + 3


def test_user_print_options_do_not_round_tool_results_and_are_restored(run_python, kernel):
    kernel.run(
        "np.set_printoptions(precision=2, suppress=True); pd.set_option('display.float_format', '{:.1f}'.format)"
    )
    result = run_python(
        "print(np.array([0.004, 1]), pd.Series([0.005]))\npd.set_option('display.max_rows', 7)\n[np.array([0.006])]"
    )
    for expected_number in ("0.004", "0.005", "0.006"):
        assert expected_number in result.text
    assert kernel.evaluate("str(np.array([0.004]))") == "[0.]"
    assert kernel.evaluate("pd.get_option('display.max_rows')") == 7


def test_prompt_includes_sources_and_cell_plot_and_tool_outputs_are_displayed(kernel, provider):
    kernel.run("import matplotlib.pyplot as plt, dataclasses\n%agent allow run_python")
    kernel.run(
        "@dataclasses.dataclass\nclass Row:\n    size: int\n\ndef double(n):\n    print('doubling')\n    return 2 * n"
    )
    kernel.run("plt.plot([1, 2]); plt.show(); print('printed'); 6 * 7")
    preview = kernel.run("%%agent --cells 1 --preview\n{{Row}} {{double}} {{_}}").stream_text
    assert provider.requests == []
    kernel.run("%agent tools add double")
    provider.enqueue(make_python_call("plt.bar([1], [2])"), make_tool_call("double", n=2), "Seen.")
    execution = kernel.run("%%agent --cells 1\n{{Row}} {{double}} {{_}}")

    # The prompt matches the preview, and has the definitions and the cell's output.
    prompt = provider.requests[0].last_text
    assert prompt in preview
    assert "@dataclasses.dataclass\nclass Row:\n    size: int\n```" in prompt
    assert "return 2 * n" in prompt
    assert "# Output:\nprinted\n42" in prompt
    assert "Sent: Row (source); double (source); _ (int); cell 4" in execution.text

    # The plot of run_python is sent and displayed. The function's printed text is only displayed.
    assert [str(request.body).count(PNG_BASE64_PREFIX) for request in provider.requests] == [1, 2, 2]
    assert provider.requests[-1].tool_results[1] == "4"
    assert execution.stream_text == ""
    assert ["image/png" in bundle for bundle in execution.displays] == [False, True, False, False]
    assert "doubling" in execution.markdown
