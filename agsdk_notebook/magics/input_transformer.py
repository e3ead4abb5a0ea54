"""An input transformer that protects prompts from IPython's own transformers.

Those strip a leading `>>>`, and treat a trailing `?` as a request for help.
"""

from agsdk_notebook import magic_syntax


def transform_magic_input(lines: list[str]) -> list[str]:
    """Replace this package's magics in `lines` with calls that pass their text unchanged."""
    source = "".join(lines)
    magic = magic_syntax.parse_cell(source, allow_wrappers=False)
    if magic and magic.arguments[:1] in " \t":
        arguments = (magic.name.lstrip("%"), magic.arguments.lstrip(" \t"), magic.body or "\n")
        return [f"get_ipython().run_cell_magic{arguments!r}\n"]
    if source.lstrip().startswith("%%"):
        return lines
    lines = list(lines)
    for index, magic in magic_syntax.find_line_magics(lines).items():
        is_command = magic.name in ("%agent", "%trigger") and magic.arguments[:1].isspace() and not magic.target
        if is_command and magic.arguments.endswith("?"):
            lines[index] = f"{magic.indent}get_ipython().run_line_magic{(magic.name[1:], magic.arguments.lstrip())!r}\n"
    return lines
