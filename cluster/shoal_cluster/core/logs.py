"""Logging for Shoal's processes.

Messages may hold text from models and clients. It is escaped and indented, so that it cannot forge a log line.
"""

import json
import logging
from datetime import UTC, datetime

from shoal_cluster.core.live_settings import LogSettings


def printable(text: str) -> str:
    """Returns the text with unprintable characters escaped, so that it cannot control a terminal."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


class _Handler(logging.StreamHandler):  # type: ignore[type-arg]
    """A log handler that filters and formats records according to the live log settings."""

    source = ""
    settings = LogSettings()

    def filter(self, record: logging.LogRecord) -> bool:
        wanted = self.settings
        if record.levelno < logging.WARNING:
            return wanted.log_info if record.levelno >= logging.INFO else wanted.log_verbose_level > 0
        return wanted.log_warning if record.levelno < logging.ERROR else wanted.log_error

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        traceback = logging.Formatter().formatException(record.exc_info) if record.exc_info else ""
        if self.settings.log_format == "json":
            fields = {"time": time, "level": record.levelname, "source": self.source, "pid": record.process}
            return json.dumps(
                fields | {"message": record.getMessage()} | ({"traceback": traceback} if traceback else {})
            )
        stamp = f"{time} " if self.settings.log_format == "ISO8601" else ""
        lines = f"{stamp}{record.levelname} {record.getMessage()}\n{traceback}".rstrip("\n").split("\n")
        return "\n  ".join(map(printable, lines))


_handler = _Handler()


def start_logging(source: str) -> None:
    _handler.source = source
    for name in ("shoal", "shoal_cluster"):
        logger = logging.getLogger(name)
        logger.handlers, logger.propagate = [_handler], False
        logger.setLevel(logging.DEBUG)


def log_for_model() -> None:
    """Sends whatever else this process logs to the server's log too, at the server's level."""
    logging.getLogger().addHandler(_handler)
    apply_log_settings(_handler.settings)


def apply_log_settings(settings: LogSettings) -> None:
    _handler.settings = settings
    if _handler in (root := logging.getLogger()).handlers:
        root.setLevel(logging.DEBUG if settings.log_verbose_level else logging.INFO)
