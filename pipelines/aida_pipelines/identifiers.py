"""Build source configurations and patient identifiers from the settings and `--issuer`."""

from aida_core import settings
from aida_core.errors import NotFoundError
from aida_core.validation import check_name
from aida_history.database.connections import Connection
from aida_history.patients.lookup import find_issuers
from aida_history.records import Identifier, SourceConfig


def build_source_config(issuer: str | None, encoding: str | None = None) -> SourceConfig:
    return SourceConfig(
        check_name(issuer or "", "--issuer") or settings.load_settings().default_issuer,
        str(settings.get_time_zone()),
        bool(issuer),
        settings.load_settings().issuer_aliases,
        record_number_systems=settings.load_settings().record_number_systems,
        encoding=encoding,
    )


def parse_patient_identifier(value: str, issuer: str | None) -> Identifier:
    if not (value := check_name(value, "PATIENT")):
        raise NotFoundError("PATIENT: must not be empty")
    return build_source_config(issuer).site.build_identifier(None, value)


def resolve_stored_identifier(connection: Connection, value: str, issuer: str | None) -> Identifier:
    """Return the stored identifier. `issuer` may be omitted if only one issuer has `value`."""
    identifier = parse_patient_identifier(value, issuer)
    issuers = find_issuers(connection, identifier.value)
    if identifier.issuer in issuers:
        return identifier
    if not issuer and len(issuers) == 1:
        return Identifier(issuers[0], identifier.value)
    hint = f"; name its issuer with --issuer: {', '.join(issuers)}" if issuers else ""
    raise NotFoundError(f"no record has this identifier{hint}")
