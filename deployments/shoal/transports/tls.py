"""Turns PEM files into the TLS settings of an HTTP or gRPC server or client."""

import contextlib
import ssl
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shoal_cluster.core.errors import ConfigError


@dataclass(frozen=True)
class Tls:
    """The paths of the PEM files for one end of a TLS connection."""

    certificate: str = ""
    key: str = ""
    authority: str = ""
    """The CA that must have signed the peer's certificate. Without one, a client trusts the system's."""

    def context(self, *, server: bool) -> ssl.SSLContext:
        purpose = ssl.Purpose.CLIENT_AUTH if server else ssl.Purpose.SERVER_AUTH
        with self._as_config_error():
            context = ssl.create_default_context(purpose, cafile=self.authority or None)
            if self.certificate:  # The empty password stops OpenSSL from prompting for one.
                context.load_cert_chain(self.certificate, self.key or None, password="")
        if self.authority:
            context.verify_mode = ssl.CERT_REQUIRED
        return context

    def grpc_credentials(self) -> Any:
        """Returns them for grpcio's client."""
        import grpc

        self.context(server=False)  # gRPC would not say what is wrong with the files.
        paths = (self.certificate, self.key or self.certificate, self.authority)
        certificate, key, authority = (Path(path).read_bytes() if path else None for path in paths)
        return grpc.ssl_channel_credentials(authority, key, certificate)

    @contextlib.contextmanager
    def _as_config_error(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            files = ", ".join(filter(None, (self.certificate, self.key, self.authority)))
            raise ConfigError(f"TLS needs a PEM certificate and its unencrypted key; check {files}: {error}") from None
