"""Checks of the manual: the generated page is current, links resolve, and examples run."""

import contextlib
import json
import re
import shlex
import sqlite3
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest

from docs import magics
from tests.support.documents import SavedNotebook
from tests.support.judges import parse_rows
from tests.support.kernels import run_cli
from tests.support.receivers import NotificationReceiver
from tests.support.tools import SERVER

REPOSITORY_ROOT = Path(__file__).parents[1]
PAGES = [REPOSITORY_ROOT / "README.md", *sorted(REPOSITORY_ROOT.glob("docs/*.md"))]
USER_PAGES = [page for page in PAGES if page.stem not in ("architecture", "performance")]
TOPIC_PAGES = [page for page in USER_PAGES if page.stem not in ("README", "recipes")]
#: A Python block whose first line is a comment with a file name is a script, and not a notebook cell.
SCRIPT_HEADER_PATTERN = re.compile(r"# \w+\.py\n")


def parametrize_pages(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.stem)


def find_code_blocks(page):
    """Return the language and the code of each `python` and `sh` block in `page`."""
    return re.findall(r"(?ms)^```(python|sh)\n(.*?)\n```$", page.read_text(encoding="utf-8"))


def find_relative_links(page):
    """Return the target path and the anchor, which may be empty, of each relative link in `page`."""
    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8"))
    return [(page.parent / file_name if file_name else page, anchor) for file_name, anchor in links]


def list_anchors(page):
    """Return the anchor that GitHub generates for each heading in `page`."""
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text(encoding="utf-8"))
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def build_example_value(schema, definitions=None):
    """Return a value that is valid under the JSON schema `schema`. `definitions` are the `$defs` of its root."""
    definitions = schema.get("$defs", definitions)
    if "$ref" in schema:
        return build_example_value(definitions[schema["$ref"].rpartition("/")[2]], definitions)
    if "enum" in schema:
        return schema["enum"][0]
    if schema["type"] == "object":
        return {name: build_example_value(field, definitions) for name, field in schema["properties"].items()}
    if schema["type"] == "array":
        return [build_example_value(schema["items"], definitions)]
    return True if schema["type"] == "boolean" else "text"


def make_reply(request):
    """Return JSON that matches the schema in `request`, or plain text if it has no schema."""
    if request.schema and "answers" in request.schema["properties"]:
        return json.dumps(build_example_value(request.schema))
    subject, rows_by_id = parse_rows(request)
    if rows_by_id:
        return json.dumps({"order": list(rows_by_id)} if subject is None else {"match": 1})
    match = re.search(r"fits this schema:\n(.*)", f"{request.system_prompt}\n{request.last_text}")
    schema = json.loads(match[1]) if match else request.schema
    return json.dumps(build_example_value(schema)) if schema else "An answer."


@pytest.fixture
def example_files():
    """Create the files that the examples read in the working directory."""
    Path("reviews.csv").write_text("text,checked\nNo text.,negative\nA textbook.,\nFine texture.,positive\n")
    Path("codebook.txt").write_text("text: the review")
    Path("contracts").mkdir()
    Path("contracts/lease.txt").write_text("The tenant signs this text by 1 May.")
    Path("server.py").write_text(SERVER)
    nbformat.write(nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell("1")]), "colleague.ipynb")
    with contextlib.closing(sqlite3.connect("shop.db")) as connection:
        connection.executescript("CREATE TABLE orders (day); INSERT INTO orders VALUES ('2027-01-01')")


@pytest.fixture
def mock_slack_url(monkeypatch):
    """Set SLACK_URL to the URL of a mock server on loopback."""
    with contextlib.closing(NotificationReceiver()) as receiver:
        monkeypatch.setenv("SLACK_URL", receiver.target_url)
        yield


def test_magics_page_matches_parsers():
    assert magics.PAGE.read_text(encoding="utf-8") == magics.render_page(), (
        "docs/magics.md is out of date. Run `make docs`."
    )


@parametrize_pages(PAGES)
def test_links_point_to_existing_files(page):
    missing_paths = [path for path, _ in find_relative_links(page) if not path.exists()]

    assert missing_paths == []


@parametrize_pages(PAGES)
def test_links_point_to_existing_headings(page):
    broken_links = [
        f"{path.name}#{anchor}"
        for path, anchor in find_relative_links(page)
        if anchor and anchor not in list_anchors(path)
    ]

    assert broken_links == []


@parametrize_pages(USER_PAGES)
def test_user_page_has_code_block(page):
    assert find_code_blocks(page)


@parametrize_pages(TOPIC_PAGES)
def test_topic_page_has_example_before_first_section(page):
    introduction = page.read_text(encoding="utf-8").partition("\n## ")[0]

    assert "```python" in introduction


@parametrize_pages(USER_PAGES)
@pytest.mark.usefixtures("example_files", "mock_slack_url")
def test_cells_and_commands_run_without_error(page, provider, start_kernel):
    provider.default_reply = make_reply
    notebook = SavedNotebook(start_kernel, Path("analysis.ipynb").absolute())

    for language, code in find_code_blocks(page):
        if language == "sh":
            result = run_cli(*shlex.split(code.removeprefix("agsdk ")))
            assert result.returncode == 0, result.stderr
        elif not SCRIPT_HEADER_PATTERN.match(code):
            execution = notebook.run(notebook.add_and_save(code))
            assert "failed" not in execution.markdown


@pytest.mark.slow
@pytest.mark.compatibility
def test_script_example_prints_answer_in_subprocess(provider):
    provider.default_reply = make_reply
    blocks = find_code_blocks(REPOSITORY_ROOT / "docs/python.md")
    (script,) = [code for _, code in blocks if SCRIPT_HEADER_PATTERN.match(code)]
    Path("script.py").write_text(script, encoding="utf-8")

    result = subprocess.run([sys.executable, "script.py"], capture_output=True, text=True, check=False)

    assert result.returncode == 0, result.stderr
    assert result.stdout == "An answer.\n"
