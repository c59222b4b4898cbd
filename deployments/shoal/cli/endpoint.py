"""The HTTP client through which the commands call a router."""

import argparse
import os
import ssl
from dataclasses import dataclass, field
from typing import Any

import requests

from shoal.transports.tls import Tls
from shoal_cluster.core.errors import ShoalError, Unavailable
from shoal_cluster.core.tokens import ADMIN_VARIABLE, USER_VARIABLE, read_tokens

_CONNECT_TIMEOUT_S = 5


@dataclass(frozen=True)
class RouterClient:
    """A router's URL, with the token and TLS files for calling it."""

    url: str
    token: str = ""
    files: Tls = field(default_factory=Tls)

    @classmethod
    def of(cls, options: argparse.Namespace) -> "RouterClient":
        files = Tls(options.tls_cert, options.tls_key, options.tls_ca)
        url = options.url if "://" in options.url else f"{'http' if files == Tls() else 'https'}://{options.url}"
        tokens = read_tokens(options.token_file, ADMIN_VARIABLE if ADMIN_VARIABLE in os.environ else USER_VARIABLE)
        return cls(url.rstrip("/"), next(iter(tokens), ""), files)

    @property
    def headers(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self.token}"} if self.token else {}

    def tls(self) -> ssl.SSLContext | None:
        return self.files.context(server=False) if self.url.startswith("https:") else None

    def call(self, method: str, path: str, body: object = None) -> Any:
        try:
            with requests.Session() as session:
                session.trust_env = False  # A proxy from the environment is meant for the internet.
                if self.tls():
                    session.verify, own = self.files.authority or True, self.files.certificate
                    session.cert = (own, self.files.key or own) if own else None
                response = session.request(
                    method, self.url + path, json=body, headers=self.headers, timeout=(_CONNECT_TIMEOUT_S, None)
                )
            answer = response.json() if response.content else None
        except requests.RequestException as error:
            reason = type(error).__name__
            raise Unavailable(
                f"no Shoal server answers at {self.url} ({reason}); check TLS flags, and that --url is its HTTP port"
            ) from None
        if not response.ok:
            raise ShoalError(answer.get("error") if isinstance(answer, dict) else response.reason)
        return answer
