"""Download and conversion of the built-in model, which all processes share through the Hugging Face cache."""

import io
from collections.abc import Callable
from pathlib import Path
from typing import Any

import filelock

from agsdk_notebook.providers.local import MODEL_REPOSITORY, MODEL_REVISION

_CHECKPOINT_FILENAMES = ("config.json", "tokenizer.json", "chat_template.jinja", "model.safetensors")


def prepare_weights(on_status: Callable[[str], None]) -> Path:
    """Return the path of the built-in model's GGUF file, downloading and converting the checkpoint if needed."""
    import huggingface_hub

    gguf_path = huggingface_hub.cached_assets_path("agsdk-notebook") / f"granite-{MODEL_REVISION[:8]}-q8_0.gguf"
    with filelock.FileLock(gguf_path.with_suffix(".lock")):
        if not gguf_path.exists():
            from agsdk_notebook.providers.local.convert import convert_to_gguf

            checkpoint_directory = _download_checkpoint(on_status)
            on_status("Converting the local model (only this once)")
            temporary_path = gguf_path.with_suffix(".part")
            convert_to_gguf(checkpoint_directory, temporary_path)
            temporary_path.replace(gguf_path)
    return gguf_path


def _download_checkpoint(on_status: Callable[[str], None]) -> Path:
    """Download the checkpoint and return its directory."""
    import huggingface_hub
    import tqdm

    class ProgressBar(tqdm.tqdm):  # type: ignore[misc]
        """Reports the progress of files over 100 MB to `on_status`, and prints nothing."""

        def __init__(self, *args: Any, **kwargs: Any) -> None:
            size_options = {name: kwargs[name] for name in ("total", "initial") if name in kwargs}
            super().__init__(file=io.StringIO(), **size_options)

        def display(self, *args: Any, **kwargs: Any) -> None:
            if self.total and self.total > 1e8:
                bar = ("█" * (20 * int(self.n) // int(self.total))).ljust(20, "░")
                on_status(f"Downloading the local model {bar} {self.n / 1e6:.0f} of {self.total / 1e6:.0f} MB")

    on_status("Downloading the local model")
    paths = [
        huggingface_hub.hf_hub_download(MODEL_REPOSITORY, filename, revision=MODEL_REVISION, tqdm_class=ProgressBar)
        for filename in _CHECKPOINT_FILENAMES
    ]
    return Path(paths[0]).parent
