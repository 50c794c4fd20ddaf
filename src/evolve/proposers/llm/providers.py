"""The providers that Evolve knows by name: their addresses, their variables and their default models."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from evolve.config import DEFAULT_MODEL

SERVER = "evolve-server"
"""The DSPy provider for any server that speaks OpenAI's chat dialect."""
LITELLM = "litellm"
"""Stands for a provider that DSPy reaches only through LiteLLM."""
CLOUD_SECRETS = ("AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "AZURE_CLIENT_SECRET")

# A cloud serves each maker's models in that maker's dialect. Bedrock's names with a region or a version belong to its
# Converse API, which only LiteLLM speaks.
_CLOUD_MODELS = {
    r"bedrock/anthropic\.claude-[^:]*(?<!-v\d)": "bedrock-anthropic",
    r"bedrock/openai\..*": "bedrock-chat",
    r"vertex_ai/gemini.*": "vertex",
    r"vertex_ai/claude.*": "vertex-anthropic",
}


@dataclass(frozen=True)
class Provider:
    """A service that hosts models."""

    name: str
    """The part of a model's name before the slash."""
    dspy_name: str = LITELLM
    host: str = ""
    keys: tuple[str, ...] = ()
    """The variables that may hold its key, if they are not just `NAME_API_KEY`."""
    addresses: tuple[str, ...] = ()
    """Variables that may hold its address, besides `NAME_BASE_URL` and `NAME_API_BASE`."""
    version: str = ""
    """The last part of its address, which the provider's own clients add to those variables."""
    default_model: str = ""
    key_starts: tuple[str, ...] = ()
    """The prefixes by which its keys can be recognised."""
    is_cloud: bool = False
    """Whether a cloud platform's sign-in can be used instead of a key."""
    litellm_options: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """LiteLLM does not read `.env`, so it is given these options, each from the first variable that is set."""

    @property
    def key_variables(self) -> tuple[str, ...]:
        """The variables that may hold its key, in order of preference."""
        return self.keys or (f"{self._prefix}_API_KEY",)

    @property
    def address_variables(self) -> tuple[str, ...]:
        """The variables that may hold its address, in order of preference."""
        return (*self.addresses, f"{self._prefix}_API_BASE", f"{self._prefix}_BASE_URL")

    @property
    def _prefix(self) -> str:
        return self.name.upper().replace("-", "_")


PROVIDERS = {
    provider.name: provider
    for provider in (
        Provider("openrouter", "openrouter", "openrouter.ai", default_model=DEFAULT_MODEL),
        Provider(
            "openai",
            "openai",
            "api.openai.com",
            default_model="openai/gpt-6.2-sol",
            key_starts=("sk-proj-", "sk-svcacct-"),
        ),
        Provider(
            "anthropic",
            "anthropic",
            "api.anthropic.com",
            keys=("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"),
            version="v1",
            default_model="anthropic/claude-sonnet-5-5",
            key_starts=("sk-ant-",),
        ),
        Provider(
            "gemini",
            "gemini",
            "generativelanguage.googleapis.com",
            keys=("GEMINI_API_KEY", "GOOGLE_API_KEY"),
            addresses=("GOOGLE_GEMINI_BASE_URL",),
            version="v1beta",
            default_model="gemini/gemini-4-hydrogen",
            key_starts=("AIza",),
        ),
        Provider("groq", "groq", "api.groq.com"),
        Provider("deepseek", "deepseek", "api.deepseek.com"),
        Provider("xai", "xai", "api.x.ai"),
        Provider("mistral", host="api.mistral.ai"),
        Provider("deepinfra", "deepinfra"),
        Provider("parasail", "parasail"),
        Provider("moonshot", "moonshotai", keys=("MOONSHOT_API_KEY", "MOONSHOTAI_API_KEY")),
        Provider("moonshotai", "moonshotai", keys=("MOONSHOTAI_API_KEY", "MOONSHOT_API_KEY")),
        Provider("together_ai", "together", keys=("TOGETHERAI_API_KEY", "TOGETHER_API_KEY")),
        Provider("fireworks_ai", "fireworks", keys=("FIREWORKS_AI_API_KEY", "FIREWORKS_API_KEY")),
        Provider("huggingface", keys=("HUGGINGFACE_API_KEY", "HF_TOKEN")),
        Provider(
            "azure",
            "azure",
            keys=("AZURE_OPENAI_API_KEY", "AZURE_API_KEY"),
            addresses=("AZURE_OPENAI_ENDPOINT",),
            is_cloud=True,
        ),
        Provider(
            "bedrock",
            keys=("AWS_BEARER_TOKEN_BEDROCK",),
            is_cloud=True,
            litellm_options={
                "aws_access_key_id": ("AWS_ACCESS_KEY_ID",),
                "aws_secret_access_key": ("AWS_SECRET_ACCESS_KEY",),
                "aws_session_token": ("AWS_SESSION_TOKEN",),
                "aws_profile_name": ("AWS_PROFILE",),
                "aws_region_name": ("AWS_REGION_NAME", "AWS_REGION", "AWS_DEFAULT_REGION"),
                "aws_bedrock_runtime_endpoint": ("AWS_ENDPOINT_URL_BEDROCK_RUNTIME", "AWS_ENDPOINT_URL"),
            },
        ),
        Provider(
            "vertex_ai",
            is_cloud=True,
            litellm_options={
                "vertex_project": ("VERTEXAI_PROJECT", "GOOGLE_CLOUD_PROJECT"),
                "vertex_location": ("VERTEXAI_LOCATION", "GOOGLE_CLOUD_LOCATION"),
                "vertex_credentials": ("GOOGLE_APPLICATION_CREDENTIALS",),
            },
        ),
        *(Provider(name, SERVER, version="v1") for name in ("ollama", "ollama_chat", "hosted_vllm", "lm_studio")),
    )
}


def split_name(model: str) -> tuple[Provider, str]:
    """Return a model's provider, and the name that the provider has for the model."""
    prefix, slash, name = model.partition("/")
    if not slash:
        if model.startswith("claude"):
            prefix = "anthropic"
        elif model.startswith("gemini"):
            prefix = "gemini"
        else:
            prefix = "openai"
    return PROVIDERS.get(prefix) or Provider(prefix), name or model


def dspy_provider_of(model: str) -> str:
    """Return DSPy's name for the API that serves a model at its provider's own address."""
    served = (api for pattern, api in _CLOUD_MODELS.items() if re.fullmatch(pattern, model))
    return next(served, split_name(model)[0].dspy_name)


def find_provider_by_host(host: str | None) -> Provider | None:
    """Return the provider that owns a host, if it is a known one."""
    if host and host.endswith((".openai.azure.com", ".services.ai.azure.com", ".cognitiveservices.azure.com")):
        return PROVIDERS["azure"]
    return next((provider for provider in PROVIDERS.values() if provider.host == host and host), None)
