"""Calling the gateway from a command. It needs only the client's dependencies."""

import os
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import grpc
from google.protobuf.json_format import MessageToDict
from google.protobuf.message import Message

from aida_client import AidaClientError, Client, Sex, UnavailableError
from aida_core import settings
from aida_core.errors import InvalidInputError, get_exit_code
from aida_core.terminal import print_stderr

SEXES = {"f": Sex.SEX_FEMALE, "m": Sex.SEX_MALE, "o": Sex.SEX_OTHER}


def load_tls_credentials() -> grpc.ChannelCredentials | None:
    """Load the TLS credentials for AIDA_GATEWAY_URL, if any are configured."""
    names = (os.environ.get(f"AIDA_TLS_{suffix}") for suffix in ("CA", "KEY", "CERTIFICATE"))
    ca, key, certificate = (Path(name).read_bytes() if name else None for name in names)
    if bool(key) != bool(certificate):
        raise InvalidInputError("AIDA_TLS_KEY and AIDA_TLS_CERTIFICATE: go together")
    use_tls = (ca or key) and os.environ.get("AIDA_GATEWAY_URL")
    return grpc.ssl_channel_credentials(ca, key, certificate) if use_tls else None


@contextmanager
def connect_gateway() -> Iterator[Client]:
    """Yield a gateway client. A failed call exits with its error's exit code."""
    try:
        client = Client(
            settings.get_gateway_address(),
            credentials=load_tls_credentials(),
            token=os.environ.get("AIDA_TOKEN"),
        )
    except ValueError:
        raise InvalidInputError("AIDA_TOKEN: is sent only over TLS; set AIDA_TLS_CA") from None
    try:
        with client:
            yield client
    except AidaClientError as error:
        print_stderr(f"aida: {error}")
        if isinstance(error, UnavailableError) and os.environ.get("AIDA_GATEWAY_URL"):
            print_stderr("A refused or missing certificate looks like this too: see AIDA_TLS_*.")
        elif isinstance(error, UnavailableError):
            print_stderr("`aida status` shows what is down, and `aida up` starts it again.")
        sys.exit(get_exit_code(error.code.name))


@contextmanager
def require_utf8() -> Iterator[None]:
    """Convert a `UnicodeError` from building a request to `InvalidInputError`."""
    try:
        yield
    except UnicodeError:
        raise InvalidInputError("an argument is not UTF-8 text") from None


def get_request_fields(arguments: Namespace) -> dict[str, Any]:
    """Return the fields common to the three request types that `arguments` sets."""
    fields = {"model": arguments.model, "request_id": arguments.request_id}
    if arguments.patient is not None:
        fields["patient"] = {"value": arguments.patient, "issuer": arguments.issuer}
    if arguments.age is not None or arguments.sex:
        sex = arguments.sex and SEXES[arguments.sex[0]]
        fields["demographics"] = {"age_years": arguments.age, "sex": sex}
    if "encounter" in arguments:
        fields |= {"encounter_id": arguments.encounter, "first_visit": arguments.first_visit}
    if getattr(arguments, "doctor_diagnosis", None):
        fields["doctor_diagnosis"] = {"code": arguments.doctor_diagnosis}
    if getattr(arguments, "as_of", None):
        from aida_history.formats.times import read_time

        fields["as_of"] = read_time(arguments.as_of, settings.get_time_zone(), "--as-of").first
    return fields


def convert_response_to_dict(response: Message) -> dict[str, object]:
    return MessageToDict(
        response, always_print_fields_with_no_presence=True, preserving_proto_field_name=True
    )
