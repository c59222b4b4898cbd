"""The actor that loads one instance of a model under its host policy, reports on it, and serves it."""

import asyncio
import contextlib
import gc
import importlib
import logging
import os
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import ray

from shoal_cluster.backends.base import ModelContext
from shoal_cluster.backends.loading import load_backend, parameters_of
from shoal_cluster.backends.stepping import ModelStepper, recovery_policy
from shoal_cluster.backends.triton_python import calls, metrics, utils
from shoal_cluster.backends.warmup import warm_up
from shoal_cluster.core.errors import ShoalError
from shoal_cluster.core.formats import FORMAT_VERSION, pack, unpack
from shoal_cluster.core.live_settings import LogSettings
from shoal_cluster.core.logs import apply_log_settings, log_for_model
from shoal_cluster.core.packed_settings import settings_from_fields
from shoal_cluster.core.settings import Settings
from shoal_cluster.instance import packed_environment, requirements
from shoal_cluster.instance.binding import bind
from shoal_cluster.instance.crash_record import CrashRecord
from shoal_cluster.instance.engine import Engine
from shoal_cluster.instance.health import HealthCheck
from shoal_cluster.instance.permits import Permits
from shoal_cluster.instance.spec import Condition, Health, InstanceArguments, Loaded
from shoal_cluster.instance.stateful import StatefulService
from shoal_cluster.instance.stateless import StatelessService
from shoal_cluster.instance.thread import ModelThread
from shoal_cluster.repository.cache import CHUNK_BYTES, ModelCache
from shoal_cluster.repository.listing import File
from shoal_cluster.repository.revision import content_of
from shoal_cluster.runtime import object_refs
from shoal_cluster.runtime.actors import private_folder
from shoal_cluster.runtime.links.channel import Receiver
from shoal_cluster.runtime.links.endpoint import Endpoint
from shoal_cluster.runtime.process import prepare_process, spawn
from shoal_cluster.runtime.subscription import unpack_answer
from shoal_cluster.scheduling.rate_limiter import claim_of
from shoal_protos.model_config_pb2 import RateLimiter

_READINESS_CHECK_S = 1
_IDLE_READINESS_CHECK_S = 60
_log = logging.getLogger(__name__)


class Instance(Endpoint):
    """The actor of one model instance. It exchanges versioned msgpack with the controller."""

    def __init__(self, arguments: bytes, controller: Any, make_caller: Callable[[Settings, str], calls.Caller]) -> None:
        """Without `arguments`, it stays warm until it is assigned."""
        self._controller, self._make_caller = controller, make_caller
        if arguments:
            self._begin(arguments)
        else:
            importlib.import_module("shoal_cluster.backends.python.importing")

    async def assign(self, arguments: bytes) -> None:
        """Gives a warm process its model. An empty call only waits for the process."""
        if arguments:
            self._begin(arguments)

    def _begin(self, arguments: bytes) -> None:
        given = unpack(arguments, InstanceArguments, "the server's controller")
        prepare_process(given.spec.name, given.logs)
        log_for_model()
        self._record = CrashRecord()
        self._spec = given.spec
        self._revision = given.revision
        self._settings = settings_from_fields(given.settings)
        self._loop = asyncio.get_running_loop()
        self._thread = ModelThread()
        self._engine: Engine | None = None
        self._sequences: StatefulService | None = None
        self._health_changed = asyncio.Event()
        self._batch_failed = asyncio.Event()
        context = ray.get_runtime_context()
        self._actor = context.current_actor
        self._caller = calls.caller = self._make_caller(self._settings, given.name)
        metrics.on_first_metric = partial(self._loop.call_soon_threadsafe, self._announce_metrics)
        self._health = Health(1, Condition.LOADING, "", context.get_node_id(), os.getpid())
        spawn(self._load_and_serve())

    def __repr__(self) -> str:
        """Ray puts this before each line that the model prints."""
        return self._spec.name if hasattr(self, "_spec") else "instance"

    async def watch(self, seen: int) -> bytes:
        """Returns the health once it differs from the one numbered `seen`, however long that takes."""
        while seen == self._health.number:
            self._health_changed.clear()
            await self._health_changed.wait()
        return pack(self._health)

    async def ping(self, log_settings: bytes) -> None:
        apply_log_settings(unpack(log_settings, LogSettings, "the server's controller"))
        self._record.refresh()

    async def custom_metrics(self) -> bytes:
        return pack(metrics.snapshot())

    async def wait_forever(self) -> None:
        """Never returns, so that its caller hears when this actor ends."""
        await asyncio.Event().wait()

    async def stop(self) -> None:
        self._record.remove()
        if self._engine:
            self.stop_listening()
            if self._sequences:
                await self._sequences.close()
            await self._thread.call(self._engine.backend.close)
            await self._caller.close()

    async def _load_and_serve(self) -> None:
        began = self._loop.time()
        try:
            engine, folder = await self._thread.call(self._load)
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
        gc.freeze()  # Collections would otherwise walk every object of the framework, again and again.
        options = engine.spec.options
        self._thread.limit_jobs(options.max_execution_secs or self._settings.max_execution_secs)
        self._engine, utils.loading = engine, ""
        loaded = msgspec.structs.replace(loaded, load_s=self._loop.time() - began)
        self._report("", condition=Condition.READY, address=self.listen(receiver, self._settings), loaded=loaded)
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

    def _load(self) -> tuple[Engine, Path]:
        spec, revision, settings = self._spec, self._revision, self._settings
        threads = bind(spec.policy_name, spec.policy)
        cache = ModelCache(settings.cache_dir, settings.cache_bytes)
        folder = cache.open(revision, self._fetch_from_controller, self._show_progress).folder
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
        utils.loading, permits = spec.model, self._permits()
        backend, completed = load_backend(revision, context, settings)
        engine = Engine(
            backend, completed, self._thread, self._record, permits, self._health.node_id, object_refs.fetch
        )
        warm_up(engine, folder)
        return engine, folder

    def _permits(self) -> Permits | None:
        spec, settings = self._spec, self._settings
        config = RateLimiter.FromString(spec.rate_limiter)
        if settings.rate_limit == "off" or not config.resources:
            return None
        gpu = spec.device_id if spec.kind == "GPU" else None
        claim = claim_of(config, settings.rate_limit_counts(), self._health.node_id, gpu)
        return Permits(settings.name, self._caller.instance, claim, self._actor)

    def _announce_metrics(self) -> None:
        self._report(self._health.detail, has_metrics=True)

    def _fetch_from_controller(self, file: File) -> Iterator[bytes]:
        for offset in range(0, file.size, CHUNK_BYTES):
            call = self._controller.call.remote(FORMAT_VERSION, "read_chunk", self._revision.id, pack(file), offset)
            yield unpack_answer(call.future().result(), bytes)

    def _show_progress(self, done: int, total: int) -> None:
        self._loop.call_soon_threadsafe(self._report, f"fetched {done / 2**20:.1f} of {total / 2**20:.1f} MiB")

    def _report(self, detail: str, **changes: Any) -> None:
        detail = detail.encode(errors="backslashreplace").decode()  # A model's error may not be valid Unicode.
        self._health = msgspec.structs.replace(self._health, number=self._health.number + 1, detail=detail, **changes)
        self._health_changed.set()
