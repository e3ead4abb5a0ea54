"""The toolkits that the benchmarks compare. Each peer is installed in its own virtual environment."""

import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path


@dataclass
class Toolkit:
    name: str
    #: The first requirement is the toolkit itself. agsdk-notebook has none, and runs in the current environment.
    requirements: tuple
    #: The cell that loads and configures the toolkit.
    setup_code: str
    #: The cell that sends one prompt.
    prompt_code: str
    #: Modules that the toolkit imports but the benchmarks do not use. `setup_code` mocks them instead of installing.
    mocked_modules: tuple = ()

    def ensure_installed(self):
        """Create the toolkit's virtual environment if it is missing, and return its Python executable."""
        if not self.requirements:
            return sys.executable
        directory = Path(__file__).parent / ".peers" / self.name
        python = directory / ("Scripts" if sys.platform == "win32" else "bin") / "python"
        ready_marker = directory / "ready"
        if not ready_marker.exists():
            subprocess.run([sys.executable, "-m", "venv", directory], check=True)
            install_command = [python, "-m", "pip", "install", "-q"]
            package, *dependencies = self.requirements
            subprocess.run([*install_command, "ipykernel", "ipywidgets", "pandas", *dependencies], check=True)
            if self.mocked_modules:
                install_command.append("--no-deps")
            subprocess.run([*install_command, package], check=True)
            ready_marker.touch()
        return python


AGSDK = Toolkit(
    name="agsdk-notebook",
    requirements=(),
    setup_code="%load_ext agsdk_notebook",
    prompt_code="%%agent\nWrite.",
)
CHATLAS = Toolkit(
    name="chatlas",
    requirements=("chatlas",),
    setup_code=(
        "import os, chatlas\n"
        "chat = chatlas.ChatOpenAICompletions(base_url=os.environ['OPENAI_BASE_URL'], model='gpt-4o')"
    ),
    prompt_code="reply = chat.chat('Write.')",
)
JUPYTER_AI = Toolkit(
    name="jupyter-ai",
    requirements=("jupyter-ai-magic-commands",),
    setup_code=(
        "import os\n%load_ext jupyter_ai_magic_commands\n"
        "get_ipython().run_line_magic('ai', 'alias m openai/gpt-4o --api-base ' + os.environ['OPENAI_BASE_URL'])"
    ),
    prompt_code="%%ai m\nWrite.",
)
_LOTUS_MOCKED_MODULES = ("torch", "sentence_transformers", "faiss")
LOTUS = Toolkit(
    name="LOTUS",
    requirements=(
        "lotus-ai",
        "backoff",
        "litellm",
        "numpy<2",
        "pandas<3",
        "pillow",
        "scikit-learn",
        "tiktoken",
        "tqdm",
    ),
    setup_code=(
        "import os, sys, unittest.mock\n"
        f"sys.modules.update(dict.fromkeys({_LOTUS_MOCKED_MODULES}, unittest.mock.MagicMock()))\n"
        "import lotus, pandas as pd\n"
        "lotus.settings.configure(lm=lotus.models.LM('openai/gpt-4o', api_base=os.environ['OPENAI_BASE_URL']))"
    ),
    prompt_code="reply = pd.DataFrame({'text': ['Write.']}).sem_map('{text}')",
    mocked_modules=_LOTUS_MOCKED_MODULES,
)
PEERS = (CHATLAS, JUPYTER_AI, LOTUS)
CHAT_TOOLKITS = (AGSDK, CHATLAS, JUPYTER_AI)


def format_versions():
    """Return the package name and version of each peer that has been installed."""
    entries = []
    for toolkit in PEERS:
        if not (Path(__file__).parent / ".peers" / toolkit.name / "ready").exists():
            continue
        package = toolkit.requirements[0]
        code = f"import importlib.metadata; print(importlib.metadata.version({package!r}))"
        version = subprocess.check_output([toolkit.ensure_installed(), "-c", code], text=True).strip()
        entries.append(f"{package} {version}")
    return entries
