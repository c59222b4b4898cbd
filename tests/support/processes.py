"""Finds and signals a server's processes."""

import os
import signal
from pathlib import Path

from tests.support.clients import journals_in
from tests.support.waiting import eventually


def _states_of_threads(pid):
    """Returns Linux's letters for the threads that are alive."""
    try:
        stats = [path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/stat")]
    except (FileNotFoundError, ProcessLookupError):  # A thread has ended meanwhile.
        return _states_of_threads(pid)
    return {stat.rpartition(")")[2].split()[0] for stat in stats} - {"Z", "X"}


def send_signal(pid, number):
    """Returns once SIGKILL or SIGSTOP has taken effect, because the other threads run on until one has handled it."""
    os.kill(pid, number)
    expected = {"T"} if number == signal.SIGSTOP else set()
    eventually(lambda: _states_of_threads(pid) == expected)


def journal_pid(server):
    """The status names a journal that has died until its successor has reported."""
    return eventually(lambda: [row["pid"] for row in journals_in(server.status()) if _states_of_threads(row["pid"])])[0]
