"""The typed `AIDA_*` variables of the servers. Create them with `settings.load_settings`."""

from pathlib import Path
from typing import Annotated, Literal
from urllib.parse import quote

from pydantic import AfterValidator, BeforeValidator, NonNegativeInt, PositiveInt, SecretStr
from pydantic_settings import BaseSettings, SettingsConfigDict

from aida_core import settings


def _split_list(text: str) -> list[str]:
    return [item for item in map(str.strip, text.split(",")) if item]


def _parse_addresses(text: str) -> list[str]:
    return [address.removeprefix("grpc://") for address in _split_list(text)]


def _parse_aliases(text: str) -> dict[str, str]:
    pairs = (item.partition("=") for item in _split_list(text))
    aliases = {name.strip(): issuer.strip() for name, _, issuer in pairs if name.strip()}
    if not all(aliases.values()):
        raise ValueError("must be NAME=ISSUER, with commas between")
    return aliases


_Directory = Annotated[Path, AfterValidator(settings.resolve_directory)]
# Not resolved: Kubernetes deletes the directory behind a mounted secret's links at each change.
_File = Annotated[Path, AfterValidator(Path.absolute)]


class ServerSettings(BaseSettings):
    """Field `x` is the variable `AIDA_X` of docs/operate.md. An empty variable counts as unset."""

    model_config = SettingsConfigDict(
        alias_generator=lambda field: f"AIDA_{field.upper()}",
        case_sensitive=True,
        enable_decoding=False,  # Lists are comma-separated, not JSON.
        env_ignore_empty=True,
        frozen=True,
        hide_input_in_errors=True,
        validate_default=False,
    )

    home: _Directory = settings.resolve_directory(settings.DEFAULT_HOME)
    model_repository: _Directory | None = None
    database_url: SecretStr | None = None
    triton_url: Annotated[tuple[str, ...], BeforeValidator(_parse_addresses)] = ()
    triton_key: SecretStr | None = None
    triton_slots: PositiveInt = 3
    device: Literal["auto", "cpu", "gpu"] | None = None
    gateway_processes: PositiveInt = 1
    embedding_cache: NonNegativeInt = 2_000_000
    access: _File | None = None
    safety_rules: _File | None = None
    default_issuer: str = "local"
    issuer_aliases: Annotated[dict[str, str], BeforeValidator(_parse_aliases)] = {}
    record_number_systems: Annotated[tuple[str, ...], BeforeValidator(_split_list)] = ()
    timezone: Annotated[str, AfterValidator(lambda name: str(settings.parse_zone(name)))] = "UTC"

    def get_repository(self) -> Path:
        return self.model_repository or (self.home / "models").resolve()

    def get_database_url(self) -> str:
        if self.database_url:
            return self.database_url.get_secret_value()
        return settings.get_local_database_url(self.home)

    def get_triton_addresses(self) -> list[str]:
        """Default to the local socket, which no other user can bind while Triton is down."""
        if self.triton_url:
            return list(self.triton_url)
        settings.get_local_address("triton")  # Raises if it is not running.
        directory = settings.shorten_socket_directory(self.home / "run")
        return [f"unix:{quote(directory)}/{settings.TRITON_SOCKET}"]

    def get_triton_key(self) -> str | None:
        if self.triton_url:
            return self.triton_key.get_secret_value() if self.triton_key else None
        return (self.home / "run" / "triton.key").read_text("utf-8")
