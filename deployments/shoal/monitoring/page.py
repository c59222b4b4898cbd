"""Serves the status page, which gets everything that it shows from /shoal/status."""

from functools import partial
from importlib import resources

from shoal.transports.access import Permission
from shoal.transports.api import Api
from shoal.transports.http import Exchange
from shoal.transports.http_routes import Route

_FILES = {
    "/ui": ("index.html", b"text/html"),
    **{rf"/ui/{name}\.js": (f"{name}.js", b"text/javascript") for name in ("page", "views", "table", "rates")},
    r"/ui/page\.css": ("page.css", b"text/css"),
}
_HEADERS = (
    b"Content-Type: %b; charset=utf-8\r\nX-Content-Type-Options: nosniff\r\n"
    b"Content-Security-Policy: default-src 'self'; img-src data:; form-action 'none'; frame-ancestors 'none'\r\n"
)


class StatusPage(Api):
    """The routes that serve the status page's static files."""

    def routes(self) -> list[Route]:
        folder = resources.files("shoal.monitoring") / "ui"
        summary = "Serves the status page"
        files = [
            Route.get(path, summary, partial(_send, (folder / name).read_bytes(), _HEADERS % kind), Permission.NONE)
            for path, (name, kind) in _FILES.items()
        ]
        return [
            *files,
            Route.get("", summary, lambda exchange: exchange.respond(302, (), b"Location: ui\r\n"), Permission.NONE),
        ]


def _send(body: bytes, headers: bytes, exchange: Exchange) -> None:
    exchange.respond(200, [body], headers)
