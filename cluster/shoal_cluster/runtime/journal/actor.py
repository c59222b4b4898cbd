"""The journal's actor, which runs on the head."""

import asyncio
import contextlib
import logging
import os
import time
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit

import msgspec
import ray

from shoal_cluster.core.formats import pack, unpack
from shoal_cluster.core.logs import apply_log_settings
from shoal_cluster.core.settings import Settings
from shoal_cluster.runtime.actors import CONTROLLER, find_actor, private_folder
from shoal_cluster.runtime.journal.engine import AwaitsReplica, JournalError, Unreachable
from shoal_cluster.runtime.journal.places import Places, open_files, open_urls
from shoal_cluster.runtime.links.channel import Channel, Receiver
from shoal_cluster.runtime.links.endpoint import Endpoint
from shoal_cluster.runtime.process import prepare_process, spawn, start_periodic_gc
from shoal_cluster.runtime.subscription import Subscription
from shoal_cluster.scheduling.routing_table import JOURNAL, JournalInfo, Report, RoutingTable
from shoal_cluster.sequences.census import Janitor
from shoal_cluster.sequences.journal import Batch, Results

PASSWORD_VARIABLE = "SHOAL_JOURNAL_PASSWORD"
UNREACHABLE = "cannot be reached"

_TEMPORARY = "~"  # No server's name starts with it.
_ABANDONED_MS = 24 * 3600 * 1000
_log = logging.getLogger(__name__)


class Journal(Endpoint):
    """Serves a SQLite journal to the other processes, and keeps time, sweeps and counts for any journal."""

    def __init__(self, settings: Settings, deployment: str, generation: str) -> None:
        super().__init__()
        prepare_process("journal", settings.live_settings().logs)
        start_periodic_gc()
        self._is_temporary = not settings.journal
        self._engine, info = self._choose_engine(settings, deployment)
        node_id = ray.get_runtime_context().get_node_id()
        self._info = msgspec.structs.replace(info, generation=generation, node_id=node_id, pid=os.getpid())
        self._janitor = Janitor(self._engine.execute, self._info, settings)
        self._trouble: str | None = None
        self._was_crowded = False
        self._about: dict[str, object] = {"location": self._engine.location, "bytes": 0, "survives": ""}
        find_controller = partial(find_actor, settings.name, CONTROLLER)
        self._subscription = Subscription("journal", find_controller, self._apply, self._report, JOURNAL)
        self._reported = False
        self._keeping_time = spawn(self._keep_time())

    def __repr__(self) -> str:
        return "journal"

    async def generation(self) -> str:
        """Every release must keep this method."""
        return self._info.generation

    async def stop(self) -> None:
        """Closes the journal, and deletes it if it is temporary."""
        self._keeping_time.cancel()
        await self._subscription.close()
        if self._info.address:
            self.stop_listening(self._info.address)
        elif self._is_temporary:
            for name in self._engine.models():
                if name.startswith(f"{self._info.namespace}/"):
                    self._engine.delete(name)
        self._engine.close()
        if self._is_temporary and not self._info.urls:
            _remove_files(Path(self._engine.location).name)

    async def execute(self, batch: bytes) -> bytes:
        """Applies a batch of the controller's, which has no link to the journal."""
        return pack(self._execute(unpack(batch, Batch, "the controller")))

    async def read_releases(self, models: list[str] | None) -> bytes:
        """Returns the notes of these models' releases, or of all, and why the journal cannot be used, if it cannot."""
        try:
            return pack((self._janitor.read_releases(self._engine.models(), models), ""))
        except JournalError as error:
            return pack(({}, _explain(error)))

    async def forget_removed(self, present: list[str]) -> None:
        """Takes the names of the models that this server could load."""
        with contextlib.suppress(JournalError):  # Its report says why.
            for name in self._janitor.removed(self._engine.models(), present, time.monotonic()):
                self._engine.delete(name)
                _log.info("deleted %s from the journal, as that model was removed and nobody has used it since", name)

    def _choose_engine(self, settings: Settings, deployment: str) -> tuple[Places, JournalInfo]:
        namespace = f"{_TEMPORARY}{deployment}" if self._is_temporary else settings.name
        if settings.journal_is_url:
            password = os.environ.get(PASSWORD_VARIABLE, "")
            info = JournalInfo(deployment, namespace, None, tuple(settings.journal), "", password)
        elif self._is_temporary and (address := os.environ.get("RAY_REDIS_ADDRESS")):
            url, username, password = _redis_of_the_gcs(address)
            info = JournalInfo(deployment, namespace, None, (url,), username, password)
        else:
            stem = f"{ray.get_runtime_context().get_session_name()}-{settings.name}-journal-"
            _remove_files(stem, keep=stem + deployment)  # A server that was killed could not remove its own.
            paths = settings.journal or [str(private_folder() / (stem + deployment))]
            receiver = Receiver(msgspec.msgpack.Decoder(Batch), self._receive, lambda _: None)
            info = JournalInfo(deployment, namespace, self.listen(receiver, settings))
            return open_files(paths, namespace, settings), info
        return open_urls(info, settings), info

    def _receive(self, channel: Channel, batch: Batch) -> None:
        channel.send(self._execute(batch))

    def _execute(self, batch: Batch) -> Results:
        model, batch.model = batch.model, f"{self._info.namespace}/{batch.model}"
        try:
            results = self._engine.execute(batch)
        except JournalError as error:
            results = Results(model, batch.number, [], error=_explain(error))
        results.model = model
        return results

    def _apply(self, table: RoutingTable) -> None:
        apply_log_settings(table.live_settings.logs)

    def _report(self) -> Report:
        """Takes the census now, so that it is no older than the routing table that the report names."""
        self._reported, table = True, self._subscription.routing_table
        about = self._about
        is_counted = False
        try:
            about["bytes"], about["survives"] = self._engine.describe()
            models = self._engine.models()
            for name, idle_ms in models.items():
                if name.startswith(_TEMPORARY) and idle_ms > _ABANDONED_MS:
                    self._engine.delete(name)
            # A census advances the models' clocks, and the server's start-up counts as downtime.
            self._janitor.take_census(table, models if table.opened else ())
            trouble, is_counted = "", True
        except AwaitsReplica:
            trouble = self._trouble or ""
        except JournalError as error:
            trouble, about["bytes"], about["survives"] = _explain(error), 0, ""
        if trouble and not self._trouble:
            _log.error("sequences, sessions and requests with a request_id will fail, as the journal %s", trouble)
        elif not trouble and self._trouble != "" and (self._trouble or self._info.urls or not self._is_temporary):
            _log.info("the journal at %s survives %s", about["location"], about["survives"])
        self._trouble = trouble
        if self._janitor.crowded and not self._was_crowded:
            _log.warning(
                "the journal is nearly full, so no sequence or session can open; see --journal-bytes and its disk"
            )
        elif self._was_crowded and not self._janitor.crowded:
            _log.info("the journal has room again")
        self._was_crowded = self._janitor.crowded
        report = self._janitor.report(table, is_stale=not is_counted)
        report.about |= about | {"error": trouble}
        return report

    async def _keep_time(self) -> None:
        """Reports do this work too, but they stop while the controller is down."""
        while True:
            self._reported = False
            await asyncio.sleep(2)
            if not self._reported:
                self._report()


def _explain(error: JournalError) -> str:
    return f"{UNREACHABLE}: {error}" if isinstance(error, Unreachable) else str(error)


def _redis_of_the_gcs(address: str) -> tuple[str, str, str]:
    """Returns the URL, the user and the password of the Redis that Ray's GCS uses, as KubeRay passes them."""
    first = address.split(",")[0].strip()
    url = first if "://" in first else f"redis://{first}"
    if urlsplit(url).scheme == "rediss" and (authority := os.environ.get("RAY_REDIS_CA_CERT")):
        url += f"?ssl_ca_certs={authority}"
    username, password = (
        os.environ.get(f"RAY_REDIS_{name}") or os.environ.get(f"REDIS_{name}", "") for name in ("USERNAME", "PASSWORD")
    )
    return url, username, password


def _remove_files(stem: str, keep: str = "/") -> None:
    for path in private_folder().iterdir():
        if path.name.startswith(stem) and not path.name.startswith(keep):
            path.unlink(missing_ok=True)
