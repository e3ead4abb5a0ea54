"""Parsing of a magic's line."""

import pytest

from agsdk_notebook import InputError
from agsdk_notebook.magics import input_transformer, parsers


@pytest.mark.parametrize(
    ("arguments", "expected_prompt"),
    [
        pytest.param('"Reply {"ok":true}" # a comment', 'Reply {"ok":true}', id="nested quotes and comment"),
        pytest.param(r'"Say \"hi\" in C:\new"', r'Say "hi" in C:\new', id="backslashes"),
        pytest.param("--fresh 'It's {{x}}?'", "It's {{x}}?", id="apostrophe"),
    ],
)
def test_quoted_trigger_prompt_keeps_inner_quotes_and_backslashes(arguments, expected_prompt):
    assert parsers.get_trigger_parser().parse_line(f"every t 1h {arguments}").prompt == expected_prompt


@pytest.mark.parametrize("line", ["-c review reset", "--chat=review undo"])
def test_chat_option_before_command_raises_instead_of_selecting_current_chat(line):
    with pytest.raises(InputError, match="the command must come first"):
        parsers.get_agent_line_parser().parse_line(line)


def test_line_ending_in_question_mark_is_transformed_only_outside_string():
    string_lines = ['usage = """\n', "%agent system Why?\n", '"""\n']

    lines = input_transformer.transform_magic_input([*string_lines, "%agent system Why?\n"])

    assert lines == [*string_lines, "get_ipython().run_line_magic('agent', 'system Why?')\n"]
