"""The real `tritonserver`, from NVIDIA's wheel, on our model repository.

Its model-loading API runs code, and any local user can read that API's key on its command line.
So it listens only on a socket in a private directory. A TCP proxy provides `host:port`.
"""

import os
import secrets
import shutil
import sys
import sysconfig
from ctypes.util import find_library
from hashlib import sha256
from importlib.resources import files
from importlib.util import find_spec
from pathlib import Path

from aida_cli.local import devices, tcp_proxy
from aida_cli.local.processes import Service, find_free_address
from aida_core import settings
from aida_core.errors import ServerStartError
from aida_release.steps.runtimes import BACKENDS
from aida_release.triton.client import KEY_HEADER, Triton
from aida_release.triton.ensembles import GPU_CONFIG_NAME


class _TritonService(Service):
    def stop(self) -> None:
        """Also delete the shared memory of a killed server, which holds the last cases."""
        super().stop()
        for path in Path("/dev/shm").glob(f"{_get_shared_memory_prefix()}*"):
            path.unlink(missing_ok=True)


SERVICE = _TritonService("triton")

_RESTRICTED = "model-repository,shared-memory,trace,logging"
"""The APIs that load code, map memory or write files."""


def start() -> None:
    spec = find_spec("pytriton")
    if spec is None or spec.origin is None:
        raise ServerStartError(
            "no tritonserver: install aida-triton[serve], or set AIDA_TRITON_URL"
        )
    build = Path(spec.origin).parent / "tritonserver"
    SERVICE.stop()  # Processes orphaned by a crash may still hold the port.
    key_file = settings.get_home_directory() / "run" / "triton.key"
    if not key_file.exists():
        key_file.write_text(secrets.token_hex(24), "utf-8")
    settings.get_repository_directory().mkdir(parents=True, exist_ok=True)
    use_gpu = devices.select_device() == "gpu"

    # Triton gives these paths to a shell unquoted, so it gets names that hold no space or sign.
    paths = (settings.get_repository_directory(), _install_backends(build), key_file.parent)
    descriptors = [os.open(path, os.O_PATH) for path in paths]
    repository, backends, private = (f"/proc/self/fd/{descriptor}" for descriptor in descriptors)
    address = find_free_address(SERVICE.get_last_address())
    socket = f"{private}/{settings.TRITON_SOCKET}"
    stem, _, suffix = socket.rpartition(":")  # Triton joins its address and port with a colon.
    command = [
        *(sys.executable, "-I", "-S", tcp_proxy.__file__, address.rpartition(":")[2], socket),
        str(build / "bin" / "tritonserver"),
        f"--model-repository={repository}",
        f"--backend-directory={backends}",
        "--model-control-mode=explicit",
        "--disable-auto-complete-config",
        f"--grpc-address=unix:{stem}",
        f"--grpc-port={suffix}",
        f"--grpc-restricted-protocol={_RESTRICTED}:{KEY_HEADER}={settings.get_triton_key()}",
        "--allow-http=false",
        "--allow-metrics=false",
        "--log-info=false",  # It would print the options above, the key among them.
        "--exit-timeout-secs=10",
        "--backend-config=python,stub-timeout-seconds=10",
        f"--backend-config=python,shm-region-prefix-name={_get_shared_memory_prefix()}",
        *([f"--model-config-name={GPU_CONFIG_NAME}"] if use_gpu else []),
    ]
    libraries = [build.parents[1] / "nvidia_pytriton.libs", sysconfig.get_config_var("LIBDIR")]
    environment = {
        "LD_LIBRARY_PATH": os.pathsep.join(map(str, libraries)),
        # The stub takes its Python environment from the first `python3` on the path.
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ.get('PATH', '')}",
        "PYTHONDONTWRITEBYTECODE": "1",  # A new file would count as a change to the model.
        "OPENBLAS_NUM_THREADS": "1",  # The network needs the cores, not NumPy's idle threads.
        "TOKENIZERS_PARALLELISM": "false",
        **devices.get_device_environment(),
    }
    try:
        with Triton(address) as client:
            options = {"env": environment, "pass_fds": descriptors, "umask": 0o077}
            SERVICE.start(command, address, client.is_up, None, **options)
    finally:
        for descriptor in descriptors:
            os.close(descriptor)


def _get_shared_memory_prefix() -> str:
    return f"aida_{sha256(bytes(settings.get_home_directory())).hexdigest()[:16]}_"


def _install_backends(build: Path) -> Path:
    """Install the Python backend with this Python's stub, and the ONNX backends built on it."""
    version = sysconfig.get_python_version()
    stub = build / "python_backend_stubs" / version / "triton_python_backend_stub"
    library = Path(sysconfig.get_config_var("LIBDIR"), f"libpython{version}.so.1.0")
    if not stub.exists() or not (library.exists() or find_library(f"python{version}")):
        raise ServerStartError(
            "Triton needs Python 3.11 or 3.12 with its shared library. On Debian, run:\n"
            f"  sudo apt-get install -y libpython{version}"
        )
    directory = settings.get_home_directory() / "backends"
    shutil.rmtree(directory, ignore_errors=True)
    (directory / "python").mkdir(parents=True)
    for source in (*(build / "backends" / "python").glob("*.*"), stub):
        shutil.copy(source, directory / "python")  # Triton refuses links that leave the directory.
    _patch_shared_memory_permissions(directory / "python" / "libtriton_python.so")
    for backend in set(BACKENDS.values()):
        (directory / backend).mkdir()
        source_code = (files("aida_model_repository.backend") / "model.py").read_bytes()
        (directory / backend / "model.py").write_bytes(source_code)
    return directory


def _patch_shared_memory_permissions(library: Path) -> None:
    """Cases pass through /dev/shm, in files that the backend opens to all users with `fchmod`.

    It has no setting for that, and a later chmod leaves time to open one. So our copy imports
    `fchdir` in its place, which does nothing to a file, and the umask holds. Its other use of
    that name, and of `chmod` within it, is to unpack an EXECUTION_ENV_PATH, which we never set.
    """
    content, symbol = library.read_bytes(), b"\0fchmod\0"
    if (count := content.count(symbol)) != 1:
        raise ServerStartError(
            f"{library.name}: expected 1 `fchmod` symbol and found {count}, so its shared memory"
            " can't be made private; reinstall aida-triton[serve], which pins nvidia-pytriton"
        )
    library.write_bytes(content.replace(symbol, b"\0fchdir\0"))
