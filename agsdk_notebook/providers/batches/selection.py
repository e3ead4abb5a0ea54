"""The choice of a model's `BatchApi`."""

from agsdk_notebook.errors import InputError
from agsdk_notebook.providers.batches.anthropic import AnthropicBatchApi
from agsdk_notebook.providers.batches.base import BatchApi
from agsdk_notebook.providers.batches.gemini import GeminiBatchApi
from agsdk_notebook.providers.batches.openai import OpenAiBatchApi
from agsdk_notebook.providers.model import Model

_APIS_BY_PROVIDER_AND_PROTOCOL: dict[tuple[str, str], type[BatchApi]] = {
    ("openai", "responses"): OpenAiBatchApi,
    ("openai", "chat"): OpenAiBatchApi,
    ("anthropic", "messages"): AnthropicBatchApi,
    ("gemini", "gemini"): GeminiBatchApi,
}


def supports_batches(model: Model) -> bool:
    return (model.provider_name, model.protocol) in _APIS_BY_PROVIDER_AND_PROTOCOL


def get_batch_api_class(model: Model) -> type[BatchApi]:
    """Return the batch API of `model`. Raise `InputError` if it has none."""
    if not supports_batches(model):
        with_api = f" with --api {model.api}" if model.api else ""
        raise InputError(
            f"--batch (batch= in Python) needs the batch API of OpenAI, Anthropic or Gemini, got {model}{with_api}. "
            "Choose an openai/, anthropic/ or gemini/ model with its default protocol, or omit --batch."
        )
    return _APIS_BY_PROVIDER_AND_PROTOCOL[model.provider_name, model.protocol]
