"""A really small file system."""

import contextlib
import ctypes
import os
import subprocess

import pytest

_CLONE_FS = 0x200
_MOUNT = 'mount -t tmpfs -o size="$1"m tmpfs "$0"'


def on_small_disk(folder, mib, *command):
    """Returns a command line that runs in a mount namespace of its own, in which the folder is a small tmpfs."""
    folder.mkdir(exist_ok=True)
    prefix = ["unshare", "--mount", "sh", "-c", f'{_MOUNT} && shift && exec "$@"', str(folder), str(mib)]
    with contextlib.suppress(OSError):
        if not subprocess.run([*prefix, "true"], capture_output=True).returncode:
            return [*prefix, *command]
    pytest.skip("mounting a file system needs root")


@contextlib.contextmanager
def mounted(folder, mib):
    """Moves the calling thread into a mount namespace in which the folder is a small tmpfs."""
    command = on_small_disk(folder, mib, "sh", "-c", "echo && read line")
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        with open("/proc/thread-self/ns/mnt") as home, open(f"/proc/{holder.pid}/ns/mnt") as away:
            _enter(away)
            try:
                yield folder
            finally:
                _enter(home)


def _enter(namespace):
    libc, folder = ctypes.CDLL(None), os.getcwd()
    assert libc.unshare(_CLONE_FS) == libc.setns(namespace.fileno(), 0) == 0
    os.chdir(folder)


def fill(path):
    """Takes every block that is left."""
    with contextlib.suppress(OSError), open(path, "ab", buffering=0) as file:
        while True:
            file.write(bytes(2**16))
