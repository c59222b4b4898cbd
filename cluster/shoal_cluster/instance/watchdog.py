"""Ends the process when a job takes too long. The kernel does it, because a model that hangs may hold the GIL."""

import ctypes
import os
import signal
import struct
import threading
import time

TIME_LIMIT_SIGNAL = signal.SIGRTMAX - 1
"""It has no meaning to other code, so SIGALRM and the interval timers are left to the model."""

_SIGEV_THREAD_ID = 4
_EVENT = struct.Struct("Piii44x")  # struct sigevent
_TIMES = struct.Struct("llll")  # struct itimerspec
_DISARMED = _TIMES.pack(0, 0, 0, 0)


class Watchdog:
    """A POSIX timer that signals the thread that made it, so that the stack which is recorded is that thread's."""

    def __init__(self) -> None:
        library = ctypes.PyDLL("librt.so.1", use_errno=True)
        self._timer, self._set, self._limit = ctypes.c_void_p(), library.timer_settime, _DISARMED
        event = _EVENT.pack(0, TIME_LIMIT_SIGNAL, _SIGEV_THREAD_ID, threading.get_native_id())
        if library.timer_create(time.CLOCK_MONOTONIC, event, ctypes.byref(self._timer)):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))

    def set_limit(self, seconds: float) -> None:
        self._limit = _TIMES.pack(0, 0, int(seconds), int(seconds % 1 * 1e9))

    def arm(self) -> None:
        self._set(self._timer, 0, self._limit, None)

    def disarm(self) -> None:
        self._set(self._timer, 0, _DISARMED, None)
