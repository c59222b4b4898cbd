"""How much memory a process takes, and how much its machine or container allows."""

import contextlib
import functools
import resource
from pathlib import Path

import psutil

_CGROUPS = Path("/sys/fs/cgroup")


def used_bytes(*, with_children: bool) -> int:
    """Leaves out the pages of files, which processes share and the kernel can take back."""
    own = psutil.Process()
    total = 0
    for process in (own, *(own.children(recursive=True) if with_children else ())):
        with contextlib.suppress(psutil.Error):
            info = process.memory_info()
            total += info.rss - info.shared
    return total


def freed_since_peak_bytes() -> int:
    return max(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - int(psutil.Process().memory_info().rss), 0)


@functools.cache
def limit_bytes(membership: Path = Path("/proc/self/cgroup"), root: Path = _CGROUPS) -> int:
    """Returns the least of the machine's memory and the limits of this process's cgroups, in either version."""
    limits = [int(psutil.virtual_memory().total)]
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, group = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            top, name = (root / "memory", "memory.limit_in_bytes") if controllers else (root, "memory.max")
            for folder in (Path(group), *Path(group).parents):
                with contextlib.suppress(OSError, ValueError):  # A container sees only its own part. No limit is "max".
                    limits.append(int((top / folder.relative_to("/") / name).read_text()))
    return min(limits)
