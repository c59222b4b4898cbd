"""Ends the process when a job takes too long. The kernel does it, because a model that hangs may hold the GIL."""

import ctypes
import os
import signal
import struct
import threading
import time
from functools import partial

TIME_LIMIT_SIGNAL = signal.SIGRTMAX - 1
"""It has no meaning to other code, so SIGALRM and the interval timers are left to the model."""

_SIGEV_THREAD_ID = 4
_EVENT = struct.Struct("Piii44x")  # struct sigevent
_TIMES = struct.Struct("llll")  # struct itimerspec


class Watchdog:
    """A POSIX timer that signals the thread that made it, so that the stack which is recorded is that thread's."""

    def __init__(self) -> None:
        library = ctypes.PyDLL("librt.so.1", use_errno=True)
        self._timer = ctypes.c_void_p()
        self._set = partial(ctypes.PyDLL("librt.so.1").timer_settime, self._timer, 0)
        self.arm = self.disarm = partial(self._set, _TIMES.pack(0, 0, 0, 0), None)
        event = _EVENT.pack(0, TIME_LIMIT_SIGNAL, _SIGEV_THREAD_ID, threading.get_native_id())
        if library.timer_create(time.CLOCK_MONOTONIC, event, ctypes.byref(self._timer)):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))

    def set_limit(self, seconds: float) -> None:
        self.arm = partial(self._set, _TIMES.pack(0, 0, int(seconds), int(seconds % 1 * 1e9)), None)
