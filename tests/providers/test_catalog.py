"""The example models in the catalog, the docs and the source."""

import inspect
import re
from pathlib import Path

import openai.types.shared.chat_model

from agsdk_notebook.providers.catalog import SERVICES

PROJECT_ROOT = Path(__file__).parents[2]


def test_examples_use_no_deprecated_openai_model():
    deprecation_notice = inspect.getsource(openai.types.shared.chat_model).split('"""')[1]
    deprecated_models = set(re.findall(r'"([\w.-]+)"', deprecation_notice))
    paths = [
        PROJECT_ROOT / "README.md",
        *PROJECT_ROOT.glob("docs/*.md"),
        *PROJECT_ROOT.glob("notebooks/*.ipynb"),
        *PROJECT_ROOT.glob("agsdk_notebook/**/*.py"),
    ]
    text = " ".join(path.read_text() for path in paths)
    example_models = {*re.findall(r"openai/([\w.-]*\w)", text), SERVICES["openai"].example_model}
    assert "gpt-4o" in deprecated_models
    assert example_models & deprecated_models == set()
