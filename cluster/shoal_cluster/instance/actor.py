"""Loads one seat's model under its host policy, reports on it, and serves it."""

import asyncio
import dataclasses
import gc
import logging
import os
from collections.abc import Callable, Iterator
from typing import Any

import ray

from shoal_cluster.backends.base import ModelContext
from shoal_cluster.backends.loading import load_backend, parameters_of
from shoal_cluster.backends.runner import Runner
from shoal_cluster.backends.stepping import ModelStepper
from shoal_cluster.backends.triton_python import calls
from shoal_cluster.backends.warmup import warm_up
from shoal_cluster.core.errors import ShoalError
from shoal_cluster.core.live_settings import LogSettings
from shoal_cluster.core.logs import apply_log_settings
from shoal_cluster.core.settings import Settings
from shoal_cluster.instance.binding import bind
from shoal_cluster.instance.spec import Condition, Health, InstanceSpec, Loaded
from shoal_cluster.instance.stateful import StatefulService
from shoal_cluster.instance.stateless import StatelessService
from shoal_cluster.instance.thread import ModelThread
from shoal_cluster.repository.cache import CHUNK_BYTES, ModelCache
from shoal_cluster.repository.listing import File
from shoal_cluster.repository.revision import Revision
from shoal_cluster.runtime import object_refs
from shoal_cluster.runtime.links.channel import Receiver
from shoal_cluster.runtime.links.endpoint import Endpoint
from shoal_cluster.runtime.process import Signal, prepare_process, spawn

REPORT_EVERY_S = 2
_log = logging.getLogger(__name__)


class Instance(Endpoint):
    def __init__(
        self,
        seat: InstanceSpec,
        revision: Revision,
        settings: Settings,
        controller: Any,
        make_caller: Callable[[Settings], calls.Caller],
    ) -> None:
        prepare_process(seat.name, settings.live_settings().logs)
        self._seat = seat
        self._revision = revision
        self._settings = settings
        self._controller = controller
        self._loop = asyncio.get_running_loop()
        self._thread = ModelThread()
        self._runner: Runner | None = None
        self._changed = Signal()
        self._caller = make_caller(settings)
        self._health = Health(1, Condition.LOADING, "", ray.get_runtime_context().get_node_id(), os.getpid())
        spawn(self._live())

    def __repr__(self) -> str:
        """Ray puts this before each line that the model prints."""
        return self._seat.name

    async def watch(self, seen: int, logs: LogSettings) -> Health:
        """Returns when the health differs from the one numbered `seen`, or after a while regardless."""
        apply_log_settings(logs)
        if seen == self._health.number:
            await self._changed.wait(REPORT_EVERY_S)
        return self._health

    async def stop(self) -> None:
        if self._runner:
            self.stop_listening()
            await self._thread.call(self._runner.backend.close)
            await self._caller.close()

    async def _live(self) -> None:
        began = self._loop.time()
        try:
            runner, receiver = await self._thread.call(self._load)
        except ShoalError as error:
            self._report(condition=Condition.FAILED, detail=str(error))
            return
        except Exception as error:
            _log.exception("model %r failed to load", self._seat.model)
            detail = f"model {self._seat.model!r} failed to load: {type(error).__name__}: {error}"
            self._report(condition=Condition.FAILED, detail=detail)
            return
        gc.freeze()  # Collections would otherwise walk every object of the framework, again and again.
        options = runner.spec.options
        self._thread.limit_jobs(options.max_execution_secs or self._settings.max_execution_secs)
        self._runner, calls.caller = runner, self._caller
        loaded = Loaded(
            runner.spec.config.SerializeToString(),
            runner.recoverable,
            runner.spec.signatures,
            self._loop.time() - began,
        )
        self._report(condition=Condition.READY, detail="", address=self.listen(receiver, self._settings), loaded=loaded)
        while not (complaint := await self._thread.call(runner.complaint)):
            await asyncio.sleep(1)
        self._report(condition=Condition.AILING, detail=complaint)

    def _load(self) -> tuple[Runner, Receiver]:
        seat, revision, settings = self._seat, self._revision, self._settings
        threads = bind(seat.policy_name, seat.policy)
        cache = ModelCache(settings.cache_dir, settings.cache_bytes)
        folder = cache.open(revision, self._ship, self._show_progress).folder
        context = ModelContext(
            name=seat.model,
            version=seat.version,
            directory=folder / revision.folder,
            parameters=parameters_of(revision.parsed_config()),
            instance=seat.name,
            kind=seat.kind,
            device_id=0 if seat.policy.gpus else seat.device_id,  # Ray hides the GPUs that are not ours.
            threads=threads,
        )
        runner = Runner(*load_backend(revision, context, settings), self._health.node_id, object_refs.fetch)
        warm_up(runner, folder)
        if runner.spec.stateful:
            return runner, StatefulService(ModelStepper(runner, folder, seat.policy_name), self._thread).receiver
        return runner, StatelessService(runner, self._thread).receiver

    def _ship(self, file: File) -> Iterator[bytes]:
        for offset in range(0, file.size, CHUNK_BYTES):
            chunk = self._controller.read_chunk.remote(self._revision.id, file, offset).future().result()
            if isinstance(chunk, ShoalError):
                raise chunk
            yield chunk

    def _show_progress(self, done: int, total: int) -> None:
        detail = f"fetched {done / 2**20:.1f} of {total / 2**20:.1f} MiB"
        self._loop.call_soon_threadsafe(lambda: self._report(detail=detail))

    def _report(self, **changes: Any) -> None:
        self._health = dataclasses.replace(self._health, number=self._health.number + 1, **changes)
        self._changed.fire()
