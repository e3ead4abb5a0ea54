"""JSON serialization of `Model`. Every key here is part of the store's format."""

from agsdk_notebook.messages import Json
from agsdk_notebook.providers.model import Model


def encode_model(model: Model) -> Json | None:
    """Serialize `model` for a conversation's settings.

    Return None if it wraps a pydantic-ai object, whose name alone could resolve to another base URL.
    """
    if model.instance:
        return None
    return {
        "provider_name": model.provider_name,
        "name": model.name,
        "base_url": model.base_url,
        "key_env": model.key_env,
        "thinking": model.thinking,
        "temperature": model.temperature,
        "max_tokens": model.max_tokens,
        "context_window": model.context_window,
        "api": model.api,
        "headers": model.headers,
        "priced_as": model.priced_as,
        "rpm": model.rpm,
        "tpm": model.tpm,
        **({"params": model.params} if model.params else {}),
    }


def decode_model(data: Json) -> Model:
    """Deserialize a model. A key that an earlier format lacks gets its default."""
    return Model(
        provider_name=data["provider_name"],
        name=data["name"],
        base_url=data.get("base_url"),
        key_env=data.get("key_env"),
        thinking=data.get("thinking"),
        temperature=data.get("temperature"),
        max_tokens=data.get("max_tokens"),
        context_window=data.get("context_window"),
        api=data.get("api"),
        headers=tuple((header, variable) for header, variable in data.get("headers", ())),
        priced_as=data.get("priced_as"),
        rpm=data.get("rpm"),
        tpm=data.get("tpm"),
        params=data.get("params", {}),
    )
