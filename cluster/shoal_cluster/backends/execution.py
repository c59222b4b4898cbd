"""What a running batch can ask of, and hand to, whoever waits for it."""

import threading

from shoal_cluster.request import Result, bundle


class Execution:
    """Any thread may call it."""

    def is_cancelled(self, index: int) -> bool:
        return False

    def emit(self, index: int, result: Result, final: bool) -> None:
        """One response of a decoupled model. It blocks while the reader is too far behind."""
        raise NotImplementedError


class Gathering(Execution):
    """Holds a decoupled model's responses until all are there, for a step that must be committed whole."""

    def __init__(self, size: int) -> None:
        self._results: list[list[Result]] = [[] for _ in range(size)]
        self._finals = threading.Semaphore(0)

    def emit(self, index: int, result: Result, final: bool) -> None:
        self._results[index].append(result)
        if final:
            self._finals.release()

    def wait(self) -> list[Result]:
        for _ in self._results:
            self._finals.acquire()
        return [bundle(results) for results in self._results]
