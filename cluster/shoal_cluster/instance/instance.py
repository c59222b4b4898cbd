"""Loads one instance of a model under its host policy, reports on it, and serves it."""

import asyncio
import contextlib
import logging
import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import ray

from shoal_cluster.backends.base import ModelContext
from shoal_cluster.backends.loading import load_backend, parameters_of
from shoal_cluster.backends.stepping import ModelStepper, recovery_policy
from shoal_cluster.backends.triton_python import calls
from shoal_cluster.backends.warmup import warm_up
from shoal_cluster.core.errors import ShoalError
from shoal_cluster.core.formats import FORMAT_VERSION, pack
from shoal_cluster.core.settings import Settings
from shoal_cluster.instance import packed_environment, requirements
from shoal_cluster.instance.binding import bind
from shoal_cluster.instance.crash_record import InstancePage
from shoal_cluster.instance.engine import Engine
from shoal_cluster.instance.health import HealthCheck
from shoal_cluster.instance.loader import OwnLoader, SharedLoader, Sizes, process_memory
from shoal_cluster.instance.permits import Permits
from shoal_cluster.instance.spec import Condition, Health, InstanceArguments, Loaded
from shoal_cluster.instance.stateful import StatefulService
from shoal_cluster.instance.stateless import StatelessService
from shoal_cluster.instance.thread import ModelThread
from shoal_cluster.repository.cache import CHUNK_BYTES, CachedModel, ModelCache
from shoal_cluster.repository.listing import File
from shoal_cluster.repository.revision import content_of
from shoal_cluster.runtime import object_refs
from shoal_cluster.runtime.actors import private_folder
from shoal_cluster.runtime.links.channel import Receiver
from shoal_cluster.runtime.links.endpoint import Endpoint
from shoal_cluster.runtime.process import spawn
from shoal_cluster.runtime.subscription import unpack_answer
from shoal_cluster.scheduling.rate_limiter import claim_of
from shoal_protos.model_config_pb2 import RateLimiter

_READINESS_CHECK_S = 1
_IDLE_READINESS_CHECK_S = 60
_log = logging.getLogger(__name__)


class Instance:
    """One instance of a model, from its load to its end."""

    def __init__(
        self,
        given: InstanceArguments,
        settings: Settings,
        endpoint: Endpoint,
        controller: Any,
        loader: OwnLoader | SharedLoader,
        page: InstancePage,
    ) -> None:
        self._name, self._spec, self._revision = given.name, given.spec, given.revision
        self._is_shared = given.is_shared
        self._settings = settings
        self._endpoint = endpoint
        self._controller = controller
        self._loader = loader
        self._page = page
        self._loop = asyncio.get_running_loop()
        self._thread = ModelThread(is_shared=given.is_shared)
        self._files: CachedModel | None = None
        self._engine: Engine | None = None
        self._sequences: StatefulService | None = None
        self._has_stopped = False
        self._health_changed = asyncio.Event()
        self._batch_failed = asyncio.Event()
        context = ray.get_runtime_context()
        self._actor = None if given.is_shared else context.current_actor
        self._health = Health(1, Condition.LOADING, "", context.get_node_id(), os.getpid())
        self._task = spawn(self._load_and_serve())

    async def watch(self, seen: int) -> Health | None:
        while seen == self._health.number and not self._has_stopped:
            self._health_changed.clear()
            await self._health_changed.wait()
        return None if self._has_stopped else self._health

    def announce_metrics(self) -> None:
        self._report(self._health.detail, has_metrics=True)

    async def stop(self) -> int:
        """Returns how much memory it had. In a shared process, it leaves no thread, socket or lock behind."""
        self._has_stopped = True
        self._health_changed.set()
        self._task.cancel()
        channels = self._endpoint.stop_listening(self._health.address) if self._health.address else []
        if self._sequences:
            await self._sequences.close()
        if self._engine:
            await self._thread.call(self._engine.backend.close)
        if self._is_shared:
            for channel in channels:
                channel.close()
            await self._thread.stop()
            self._page.release()
            if self._files:
                self._files.release()
        elif calls.caller:
            await calls.caller.close()
        self._engine = None
        del self._task  # Its exception would keep the model's frames.
        return self._health.loaded_bytes

    async def _load_and_serve(self) -> None:
        began = self._loop.time()
        try:
            engine, folder, sizes = await self._thread.call(self._load)
            check = HealthCheck(engine, partial(self._loop.call_soon_threadsafe, self._batch_failed.set))
            receiver, loaded = await self._serve(engine, check, folder)
        except ShoalError as error:
            self._report(str(error), condition=Condition.FAILED)
            return
        except Exception as error:
            _log.exception("model %r raised while it loaded", self._spec.model)
            detail = f"model {self._spec.model!r} failed to load: {type(error).__name__}: {error}"
            self._report(detail, condition=Condition.FAILED)
            return
        options = engine.spec.options
        self._thread.limit_jobs(options.max_execution_secs or self._settings.max_execution_secs)
        self._engine = engine
        loaded = msgspec.structs.replace(loaded, load_s=self._loop.time() - began)
        self._report(
            "",
            condition=Condition.READY,
            address=self._endpoint.listen(receiver, self._settings),
            loaded=loaded,
            loaded_bytes=sizes.loaded_bytes,
            peak_bytes=sizes.peak_bytes,
            process=process_memory(with_children=not self._is_shared),
        )
        self._report(await self._wait_until_unhealthy(engine, check), condition=Condition.UNHEALTHY)

    async def _serve(self, engine: Engine, check: HealthCheck, folder: Path) -> tuple[Receiver, Loaded]:
        # Reading every file again is worth it only if another server may meet this revision in the journal.
        content = await asyncio.to_thread(content_of, self._revision, folder) if self._settings.journal else ""
        loaded = Loaded(engine.spec.config.SerializeToString(), False, engine.spec.signatures, content=content)
        if not engine.spec.stateful:
            return StatelessService(engine, check, self._settings, self._thread).receiver, loaded
        recovery, stepper = recovery_policy(engine), ModelStepper(engine, folder, self._spec.policy_name)
        self._sequences = StatefulService(engine, check, stepper, recovery, self._settings, self._thread)
        recoverable = recovery.mode != "none"
        loaded = msgspec.structs.replace(loaded, recoverable=recoverable, movable=recoverable and recovery.visible)
        return self._sequences.receiver, loaded

    async def _wait_until_unhealthy(self, engine: Engine, check: HealthCheck) -> str:
        """Returns why the instance should be replaced."""
        while not (reason := await self._thread.call(check.problem)):
            if not engine.backend.has_readiness_check:
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._batch_failed.wait(), _IDLE_READINESS_CHECK_S)
            await asyncio.sleep(_READINESS_CHECK_S)
            self._batch_failed.clear()
        return reason

    def _load(self) -> tuple[Engine, Path, Sizes]:
        spec, revision, settings = self._spec, self._revision, self._settings
        threads = bind(spec.policy_name, spec.policy)
        cache = ModelCache(settings.cache_dir, settings.cache_bytes)
        self._files = cache.open(revision, self._fetch_from_controller, self._show_progress)
        folder = self._files.folder
        context = ModelContext(
            name=spec.model,
            version=spec.version,
            directory=folder / revision.folder,
            parameters=parameters_of(revision.parsed_config()),
            instance=spec.name,
            kind=spec.kind,
            device_id=0 if spec.policy.gpus else spec.device_id,  # Ray hides the GPUs that are not ours.
            threads=threads,
            cache=cache,
        )
        if environment := context.parameters.get(packed_environment.PARAMETER):
            packed_environment.activate(environment, folder, private_folder() / "environments")
        if settings.install_requirements and revision.parsed_config().backend == "python":
            requirements.activate(revision, folder, Path(settings.cache_dir).expanduser() / "packages")
        permits, node = self._permits(), self._health.node_id
        with self._loader.loading(revision, self._thread, self._page) as sizes:
            backend, completed = load_backend(revision, context, settings)
            engine = Engine(backend, completed, self._thread, self._page, permits, node, object_refs.fetch)
            warm_up(engine, folder)
        return engine, folder, sizes

    def _permits(self) -> Permits | None:
        spec, settings = self._spec, self._settings
        config = RateLimiter.FromString(spec.rate_limiter)
        if settings.rate_limit == "off" or not config.resources:
            return None
        gpu = spec.device_id if spec.kind == "GPU" else None
        claim = claim_of(config, settings.rate_limit_counts(), self._health.node_id, gpu)
        return Permits(settings.name, self._name, claim, self._actor)

    def _fetch_from_controller(self, file: File) -> Iterator[bytes]:
        for offset in range(0, file.size, CHUNK_BYTES):
            chunk = self._revision.model, self._revision.id, pack(file), offset
            call = self._controller.call.remote(FORMAT_VERSION, "read_chunk", *chunk)
            yield unpack_answer(call.future().result(), bytes)

    def _show_progress(self, done: int, total: int) -> None:
        self._loop.call_soon_threadsafe(self._report, f"fetched {done / 2**20:.1f} of {total / 2**20:.1f} MiB")

    def _report(self, detail: str, **changes: Any) -> None:
        detail = detail.encode(errors="backslashreplace").decode()  # A model's error may not be valid Unicode.
        self._health = msgspec.structs.replace(self._health, number=self._health.number + 1, detail=detail, **changes)
        self._health_changed.set()
