"""The models of TensorFlow Serving's list: named at start, replaced as a whole, and watched for new versions."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Sequence

from shoal_cluster.controller.checkpoint import Checkpoint
from shoal_cluster.controller.model_manager import ModelManager
from shoal_cluster.controller.watcher import Found, Watcher
from shoal_cluster.core.errors import ConfigError, FailedPrecondition, Forbidden, ShoalError
from shoal_cluster.core.settings import Settings
from shoal_cluster.repository import model_list
from shoal_cluster.repository.revision import read_model
from shoal_protos.serving_pb2 import ListedModel, ServerConfig

_log = logging.getLogger(__name__)


class Roster:
    def __init__(self, library: ModelManager, state: Checkpoint) -> None:
        self._library = library
        self._state = state
        self._changing = asyncio.Lock()
        self._watcher = Watcher()
        self._in_file: list[ListedModel] | None = None

    @property
    def _settings(self) -> Settings:
        return self._state.deployment.settings

    async def start(self) -> list[str]:
        """Takes the list from new settings, for the library to load. Returns what must stop the start-up."""
        self._state.listed, self._in_file = {}, None
        try:
            models = await asyncio.to_thread(model_list.read_list, self._settings)
            self._state.listed = {model.name: model.SerializeToString() for model in models}
            await asyncio.to_thread(self._check_labels, models)
        except ShoalError as error:
            if not self._settings.exit_on_error:
                _log.error("%s", error)
                return []
            return [str(error)]
        self._in_file = models
        return []

    async def replace_on_request(self, config: bytes) -> None:
        models, settings = model_list.checked_models(ServerConfig.FromString(config)), self._settings
        if not (settings.model_config_file or settings.model_base_path or settings.model_control_mode == "explicit"):
            known = {place for places in (await self._library.names()).values() for place in places}
            if strangers := [model.base_path for model in models if model.base_path not in known]:
                raise Forbidden(
                    f"{strangers[0]!r} is not a model of the repository; to name other folders, "
                    "start the server with --model_config_file or --model-control-mode=explicit"
                )
        await self._replace(models)

    async def follow(self) -> None:
        await asyncio.gather(
            self._repeat(self._reread_file, lambda: self._settings.model_config_file_poll_wait_seconds),
            self._repeat(self._load_new_versions, lambda: self._settings.file_system_poll_wait_seconds),
        )

    async def _repeat(self, action: Callable[[], Awaitable[None]], period_s: Callable[[], float]) -> None:
        done, complaint = time.monotonic(), ""
        while True:
            await asyncio.sleep(min(period_s(), 1) or 1)
            if period_s() and time.monotonic() >= done + period_s() and self._state.startup_error is not None:
                try:
                    await action()
                    complaint = ""
                except ShoalError as error:
                    if complaint != (complaint := str(error)):
                        _log.warning("%s; the loaded models stay as they are", error)
                done = time.monotonic()

    async def _reread_file(self) -> None:
        if (models := await asyncio.to_thread(model_list.read_list, self._settings)) != self._in_file:
            await self._replace(models)
            self._in_file = models

    async def _load_new_versions(self) -> None:
        if self._state.listed:
            changed, _ = await self._watcher.changes(self._folders)
            async with self._changing:
                await asyncio.gather(*map(self._library.try_load, self._state.listed.keys() & (changed or ())))

    async def _folders(self) -> Found:
        return {name: [ListedModel.FromString(entry).base_path] for name, entry in self._state.listed.items()}

    async def _replace(self, models: Sequence[ListedModel]) -> None:
        async with self._changing:
            before = {name: ListedModel.FromString(entry) for name, entry in self._state.listed.items()}
            for model in models:
                if before.get(model.name, model).model_platform != model.model_platform:
                    raise ConfigError(f"model {model.name!r} cannot change its model_platform")
            await asyncio.to_thread(self._check_labels, models)
            await self._library.load_together(models)
            in_repository = await self._library.names()
            for name in before.keys() - self._state.listed.keys():
                if name in in_repository and self._settings.model_control_mode != "explicit":
                    await self._library.try_load(name)
                else:
                    await self._library.unload(name)

    def _check_labels(self, models: Sequence[ListedModel]) -> None:
        """A label takes effect with the version that it names, so it need only be one that will be served."""
        for model in (model for model in models if model.version_labels):
            served = [r.version for r in read_model(model.name, [model.base_path], self._settings, 0, listed=model)]
            for label, version in sorted(model.version_labels.items()):
                if version not in served:
                    raise FailedPrecondition(
                        f"model {model.name!r}: label {label!r} names version {version}, but the versions served "
                        f"are {served}; change the label or model_version_policy"
                    )
