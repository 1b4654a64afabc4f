"""`aida perf-gateway`: run perf_analyzer against the gateway's PredictStream.

perf_analyzer's `dynamic_grpc` client sends no credentials and counts a failed call as a success.
So it calls a private relay, which authenticates each stream and counts the errors.
"""

import json
import os
import shlex
import struct
import subprocess
from argparse import Namespace
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory
from typing import Any

import grpc

from aida_cli import gateway_client
from aida_cli.demo.cohort import generate_complaints
from aida_cli.demo.conditions import CONDITIONS
from aida_cli.output import print_result
from aida_client.tokens import Metadata, create_metadata_provider
from aida_client.v1 import diagnosis_pb2 as pb
from aida_core import settings
from aida_core.errors import FailedPreconditionError, InvalidInputError
from aida_gateway.grpc.interceptors import TRIAL_HEADER

SERVICE, METHOD = "aida.v1.DiagnosisService", "PredictStream"
REQUEST_COUNT = 50
MAX_CONCURRENCY = 256


class _Relay:
    def __init__(self, channel: grpc.Channel, credential_metadata: Metadata) -> None:
        self._call: grpc.StreamStreamMultiCallable[bytes, bytes] = channel.stream_stream(
            f"/{SERVICE}/{METHOD}"
        )
        self._metadata = ((TRIAL_HEADER, "true"), *credential_metadata)
        self.releases: list[str] = []  # One for each response.
        self.errors: list[str] = []

    def forward_stream(self, requests: Iterator[bytes], _: Any) -> Iterator[bytes]:
        try:
            for response in self._call(requests, metadata=self._metadata):
                item = pb.PredictStreamResponse.FromString(response)
                if item.HasField("error"):
                    self.errors.append(item.error.message)
                else:
                    self.releases.append(item.response.release)
                yield response
        except grpc.RpcError as error:
            # perf_analyzer opens a stream before it has a request, and cancels the last one.
            if error.code() != grpc.StatusCode.CANCELLED:
                self.errors.append(f"{error.code().name}: {error.details()}")


def run_perf_gateway(arguments: Namespace) -> None:
    with TemporaryDirectory(prefix="aida-") as directory, _open_channel() as channel:
        relay, address = _Relay(channel, _read_credential_metadata()), f"unix:{directory}/relay"
        handlers: dict[str, Any] = {
            METHOD: grpc.stream_stream_rpc_method_handler(relay.forward_stream)
        }
        server = grpc.server(
            ThreadPoolExecutor(MAX_CONCURRENCY),
            [grpc.method_handlers_generic_handler(SERVICE, handlers)],
        )
        server.add_insecure_port(address)  # The directory has mode 0700.
        input_path = _write_input(Path(directory), arguments)
        command = [*arguments.analyzer, "--service-kind", "dynamic_grpc", "-i", "grpc"]
        command += ["--grpc-method", f"{SERVICE}/{METHOD}", "-u", address]
        server.start()
        try:
            # With --json, stdout holds only the result.
            process = subprocess.run(
                [*command, "--input-data", input_path], stdout=2 if arguments.json else None
            )
        finally:
            server.stop(None).wait()
    if process.returncode:
        raise FailedPreconditionError(
            f"{arguments.analyzer[0]} exited with code {process.returncode};"
            " see its output above (dynamic_grpc needs perf_analyzer 2.60 or newer)"
        )
    if relay.errors:
        raise FailedPreconditionError(
            f"{len(relay.errors)} requests failed, and perf_analyzer counted them as successes."
            f" The first error: {relay.errors[0]}"
        )
    result = {"responses": len(relay.releases), "releases": sorted(set(relay.releases))}
    print_result(arguments, result, f"The gateway answered all {len(relay.releases)} requests.")


def _open_channel() -> grpc.Channel:
    address, options = settings.get_gateway_address(), [("grpc.enable_http_proxy", 0)]
    if credentials := gateway_client.load_tls_credentials():
        return grpc.secure_channel(address, credentials, options)
    return grpc.insecure_channel(address, options)


def _read_credential_metadata() -> Metadata:
    token, is_encrypted = os.environ.get("AIDA_TOKEN"), bool(gateway_client.load_tls_credentials())
    try:
        return create_metadata_provider(
            settings.get_gateway_address(), token, encrypted=is_encrypted
        )()
    except ValueError:
        raise InvalidInputError("AIDA_TOKEN: is sent only over TLS; set AIDA_TLS_CA") from None


def _write_input(directory: Path, arguments: Namespace) -> Path:
    """Write perf_analyzer's input: for each stream, a command that prints a size and a message."""
    random, streams = Random(0), []
    for index in range(REQUEST_COUNT):
        request = pb.PredictRequest(
            complaints=generate_complaints(random.choice(CONDITIONS), random),
            demographics=pb.Demographics(age_years=random.randint(18, 80), sex=pb.SEX_FEMALE),
            model=arguments.model,
        )
        message = pb.PredictStreamRequest(request=request).SerializeToString()
        (path := directory / f"{index}.bin").write_bytes(struct.pack("=I", len(message)) + message)
        streams.append({"message_generator": f"cat {shlex.quote(str(path))}"})
    (input_path := directory / "input.json").write_text(json.dumps({"data": streams}), "utf-8")
    return input_path
