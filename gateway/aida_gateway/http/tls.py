"""TLS for cheroot, with the handshake in a worker thread.

The built-in adapter performs it in the accept thread, where one idle connection (from a browser or
a load balancer) blocks all others.
"""

import ssl
from typing import Any

from cheroot.server import HTTPConnection, HTTPServer
from cheroot.ssl.builtin import BuiltinSSLAdapter

from aida_gateway.auth.access import Tls


class _Adapter(BuiltinSSLAdapter):
    def wrap(self, sock: Any) -> tuple[ssl.SSLSocket, dict[str, str]]:
        return self.context.wrap_socket(sock, server_side=True, do_handshake_on_connect=False), {}


class _Connection(HTTPConnection):
    def communicate(self) -> bool:
        if not self.ssl_env:
            try:
                self.socket.do_handshake()
            except OSError:
                return False
            self.ssl_env = self.server.ssl_adapter.get_environ(self.socket)
        return bool(super().communicate())  # type: ignore[no-untyped-call]


def configure_tls(server: HTTPServer, tls: Tls) -> None:
    adapter = _Adapter(str(tls.certificate), str(tls.key))
    adapter.context = tls.create_context(ssl.CERT_OPTIONAL)
    server.ssl_adapter, server.ConnectionClass = adapter, _Connection
