"""What differs between loading a model in a process of its own and in a shared one, with the measuring of it."""

import contextlib
import gc
import threading
from collections.abc import Iterator
from dataclasses import dataclass

from shoal_cluster.backends.triton_python import utils
from shoal_cluster.config.backends import find_backend
from shoal_cluster.config.registration import import_implementation
from shoal_cluster.instance.crash_record import InstancePage
from shoal_cluster.instance.spec import ProcessMemory
from shoal_cluster.instance.thread import ModelThread
from shoal_cluster.repository.revision import Revision
from shoal_cluster.runtime import memory
from shoal_cluster.runtime.process import return_freed_memory

SHARED_LOAD_S = 20
"""A load that takes longer ends a shared process, because the other loads wait for it."""
_TIDY_BYTES = 8 * 2**20


@dataclass
class Sizes:
    """What a load has been found to take, once it has ended."""

    loaded_bytes: int = 0
    peak_bytes: int = 0


def process_memory(*, with_children: bool) -> ProcessMemory:
    return ProcessMemory(memory.used_bytes(with_children=with_children), memory.limit_bytes())


class OwnLoader:
    """The model is charged for the whole process."""

    @contextlib.contextmanager
    def loading(self, revision: Revision, thread: ModelThread, page: InstancePage) -> Iterator[Sizes]:
        utils.loading = revision.model
        yield (sizes := Sizes())
        utils.loading = ""
        return_freed_memory()
        gc.freeze()  # Collections would otherwise walk every object of the framework, again and again.
        sizes.loaded_bytes = memory.used_bytes(with_children=True)
        sizes.peak_bytes = sizes.loaded_bytes + memory.freed_since_peak_bytes()

    def tidy(self, freed_bytes: int) -> None:
        """The process is about to end."""


class SharedLoader:
    """Loads one model at a time, and charges it for what the process has grown by."""

    def __init__(self) -> None:
        self._turn = threading.Lock()
        self._has_runtime = False
        self._untidy_bytes = 0

    @contextlib.contextmanager
    def loading(self, revision: Revision, thread: ModelThread, page: InstancePage) -> Iterator[Sizes]:
        file_bytes = sum(file.size for file in revision.files)
        with self._turn:
            if not self._has_runtime and (registration := find_backend(revision.parsed_config().backend)):
                import_implementation(registration)
                gc.freeze()
                self._has_runtime = True
            before = memory.used_bytes(with_children=False)
            page.begin_loading()
            try:
                with thread.within(SHARED_LOAD_S):
                    yield (sizes := Sizes())
            finally:
                page.end()
            if file_bytes > _TIDY_BYTES:
                return_freed_memory()
            # A model may have been given memory that another has freed.
            sizes.loaded_bytes = max(memory.used_bytes(with_children=False) - before, file_bytes)
            sizes.peak_bytes = sizes.loaded_bytes + file_bytes

    def tidy(self, freed_bytes: int) -> None:
        """Frees the models that have stopped, once that is worth a pause of the others."""
        self._untidy_bytes += freed_bytes
        if self._untidy_bytes > _TIDY_BYTES:
            self._untidy_bytes = 0
            gc.collect()
            return_freed_memory()
