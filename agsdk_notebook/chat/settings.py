"""A chat's model, instructions and budget, and their resolution against the environment and the project config."""

import shlex
from dataclasses import dataclass, field
from pathlib import Path

from agsdk_notebook.agent import project_config
from agsdk_notebook.agent.workspace import Workspace
from agsdk_notebook.errors import InputError
from agsdk_notebook.messages import Json
from agsdk_notebook.providers import model_parser, request_params
from agsdk_notebook.providers.model import Model
from agsdk_notebook.providers.serialization import decode_model, encode_model
from agsdk_notebook.text import to_single_line

#: The stored value for an explicitly removed budget. Unlike None, it overrides the project config's budget.
BUDGET_OFF = "off"


@dataclass(frozen=True)
class ResolvedSettings:
    """A chat's effective settings, with defaults applied."""

    model: Model
    #: False if `model` is the built-in default.
    is_model_explicit: bool
    system: str
    #: One note for each secret that was redacted from the project config's instructions.
    redaction_notes: list[str]
    budget: int | str | None
    project: project_config.ProjectConfig
    #: The file path or environment variable name behind each setting that was not set on the chat.
    origins: dict[str, Path | str]
    #: The project file that selected the model, formatted for the footer. Empty if no file did.
    model_source: str


@dataclass
class ChatSettings:
    """The settings that were set on a chat. None means unset, so that the default applies."""

    workspace: Workspace
    model: Model | None = None
    system: str | None = None
    budget: int | str | None = None
    #: For each key variable: the SDK config's key, and the in-memory key at the time that the config was applied.
    _config_keys: dict[str, tuple[str, str | None]] = field(default_factory=dict)

    @property
    def api_keys(self) -> dict[str, str]:
        """The SDK config's keys, which only this chat and its copies send. A later `set_key` overrides one."""
        return {
            variable: config_key
            for variable, (config_key, in_memory_key) in self._config_keys.items()
            if self.workspace.credentials.get_in_memory_key(variable) == in_memory_key
        }

    def set_model(self, model: Model) -> None:
        self.workspace.credentials.register_secret_variables(model.secret_variables)
        self.model = model

    def set_api_keys(self, keys: dict[str, str]) -> None:
        credentials = self.workspace.credentials
        self._config_keys = {
            variable: (credentials.register_secret(key), credentials.get_in_memory_key(variable))
            for variable, key in keys.items()
        }

    def inherit_model(self, parent: "ChatSettings") -> None:
        """Copy the model of `parent`, and the API keys of its SDK config."""
        self.model = parent.model
        self._config_keys = parent._config_keys

    def resolve(self) -> ResolvedSettings:
        """Return the effective settings. The chat overrides AGSDK_MODEL, which overrides the project config."""
        project = project_config.load_project_config(self.workspace.directory)
        credentials = self.workspace.credentials.with_keys(self.api_keys)
        origins: dict[str, Path | str] = {}
        model = self.model
        model_source = ""
        if model is None:
            model, env_path = project_config.read_model_variable(credentials)
            if env_path:
                origins["model"] = env_path
                model_source = f"{project_config.MODEL_VARIABLE} in {env_path.name}"
            elif model:
                origins["model"] = project_config.MODEL_VARIABLE
            elif project.model:
                model_source = project_config.PROJECT_CONFIG_FILE_NAME
        # The keys are attribute names of the project config.
        overrides = {
            "model": model,
            "instructions": self.system,
            "budget": self.budget,
            "rpm": model and model.rpm,
            "tpm": model and model.tpm,
        }
        for name, override in overrides.items():
            if override is None and project.path and getattr(project, name):
                origins[name] = project.path
        explicit_model = model or project.model
        budget = project.budget if self.budget is None else self.budget
        system = self.system
        redaction_notes = []
        if system is None and project.instructions:
            redactor = credentials.get_redactor()
            system = redactor(project.instructions)
            redaction_notes = redactor.notes
        return ResolvedSettings(
            model=explicit_model or model_parser.get_default_model(credentials),
            is_model_explicit=explicit_model is not None,
            system=system or "",
            redaction_notes=redaction_notes,
            budget=None if budget == BUDGET_OFF else budget,
            project=project,
            origins=origins,
            model_source=model_source,
        )

    def to_json(self) -> Json:
        """Serialize the settings for the store. The model is signed, and `restore_unset` verifies it."""
        model = self.model and encode_model(self.model)
        signature = model and self.workspace.store.signer.sign("model", model)
        return {"model": model, "model_signature": signature, "system": self.system, "budget": self.budget}

    def restore_unset(self, stored: Json) -> None:
        """Copy from `stored` each setting that was not set in this kernel.

        Raises `InputError`, and changes nothing, if that would select an endpoint that this user did not configure.
        """
        if self.model is None and stored["model"]:
            model = decode_model(stored["model"])
            if not self.workspace.store.signer.verify(stored.get("model_signature"), "model", stored["model"]):
                _reject_custom_endpoint(model)
            self.set_model(model)
        if self.system is None:
            self.system = stored["system"]
        if self.budget is None:
            self.budget = stored["budget"]


def _reject_custom_endpoint(model: Model) -> None:
    """Raise `InputError` if `model` has a setting that is not allowed in agsdk.toml."""
    options = [("--base-url", model.base_url), ("--key-env", model.key_env)]
    options += [("--header", f"{name}={variable}") for name, variable in model.headers]
    options += [("--param", shlex.quote(assignment)) for assignment in request_params.format_assignments(model.params)]
    arguments = [f"{flag} {value}" for flag, value in options if value]
    if arguments or not project_config.is_safe_model_name(model.provider_name, model.name):
        command = to_single_line(" ".join(["%agent use", str(model), *arguments]), 400)
        raise InputError(
            "This conversation's model was stored by another user, on another machine or by an earlier version. "
            f"If you trust it, run `{command}`; otherwise choose another model. Then resume again."
        )
