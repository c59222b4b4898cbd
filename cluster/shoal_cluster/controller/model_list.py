"""Serves TensorFlow Serving's model list, which is read at start-up, replaced as a whole, and watched."""

import asyncio
import logging
from collections.abc import Sequence

from shoal_cluster.controller.model_manager import ModelManager
from shoal_cluster.controller.saved_state import SavedState
from shoal_cluster.controller.watcher import Found, Watcher
from shoal_cluster.core.errors import ConfigError, FailedPrecondition, Forbidden, ShoalError
from shoal_cluster.repository import model_list
from shoal_cluster.repository.revision import read_versions
from shoal_protos.serving_pb2 import ListedModel, ServerConfig

_log = logging.getLogger(__name__)


class ModelList:
    """Keeps the listed models in line with the list's file, with reload requests, and with their folders."""

    def __init__(self, models: ModelManager, checkpoint: SavedState) -> None:
        self._models = models
        self._checkpoint = checkpoint
        self._changing = asyncio.Lock()
        self._watcher = Watcher()
        self._in_file: list[ListedModel] | None = None

    async def start(self) -> list[str]:
        """Takes the list from new settings, for the model manager to load. Returns what must stop the start-up."""
        self._checkpoint.listed, self._in_file = {}, None
        try:
            listed = await asyncio.to_thread(model_list.read_list, self._models.settings)
            self._checkpoint.listed = {model.name: model.SerializeToString() for model in listed}
            await asyncio.to_thread(self._check_labels, listed)
        except ShoalError as error:
            if not self._models.settings.exit_on_error:
                _log.error("%s", error)
                return []
            return [str(error)]
        self._in_file = listed
        return []

    async def replace_on_request(self, config: bytes) -> None:
        listed, settings = model_list.checked_models(ServerConfig.FromString(config)), self._models.settings
        if not (settings.model_config_file or settings.model_base_path or settings.model_control_mode == "explicit"):
            known = {place for places in (await self._models.find()).values() for place in places}
            if unknown := [model.base_path for model in listed if model.base_path not in known]:
                raise Forbidden(
                    f"{unknown[0]!r} is not a model of the repository; to name other folders, "
                    "start the server with --model_config_file or --model-control-mode=explicit"
                )
        if failure := await self._replace(listed):
            raise ShoalError(f"the new list is in force, but not all of its versions loaded: {failure}")

    async def reread_file(self) -> None:
        if (listed := await asyncio.to_thread(model_list.read_list, self._models.settings)) != self._in_file:
            await self._replace(listed)
            self._in_file = listed

    async def load_new_versions(self) -> None:
        if self._checkpoint.listed:
            changed, _ = await self._watcher.changes(self._folders)
            async with self._changing:
                names = self._checkpoint.listed.keys() & (changed or ())
                await asyncio.gather(*(self._models.try_load(name, "its folder changed") for name in names))

    async def _folders(self) -> Found:
        return {name: [ListedModel.FromString(entry).base_path] for name, entry in self._checkpoint.listed.items()}

    async def _replace(self, listed: Sequence[ListedModel]) -> str:
        """Returns why any version failed, of a list that took over all the same."""
        async with self._changing:
            before = {name: ListedModel.FromString(entry) for name, entry in self._checkpoint.listed.items()}
            for model in listed:
                if before.get(model.name, model).model_platform != model.model_platform:
                    raise ConfigError(f"model {model.name!r} cannot change its model_platform")
            await asyncio.to_thread(self._check_labels, listed)
            failure = await self._models.load_list(listed)
            in_repository, reason = await self._models.find(), "it was removed from the model list"
            for name in before.keys() - self._checkpoint.listed.keys():
                if name in in_repository and self._models.settings.model_control_mode != "explicit":
                    await self._models.try_load(name, f"{reason}, and is in the repository")
                else:
                    await self._models.unload(name, reason)
            return failure

    def _check_labels(self, listed: Sequence[ListedModel]) -> None:
        """A label takes effect with the version that it names, so it need only name one that will be served."""
        for model in (model for model in listed if model.version_labels):
            revisions, _ = read_versions(model.name, [model.base_path], self._models.settings, 0, listed=model)
            served = [revision.version for revision in revisions]
            for label, version in sorted(model.version_labels.items()):
                if version not in served:
                    raise FailedPrecondition(
                        f"model {model.name!r}: label {label!r} names version {version}, but the versions served "
                        f"are {served}; change the label or model_version_policy"
                    )
