"""Gives a Python model the packages of its `EXECUTION_ENV_PATH`, which is a packed or unpacked environment."""

import contextlib
import hashlib
import logging
import os
import shutil
import site
import sys
import tarfile
from importlib import metadata
from pathlib import Path

from shoal_cluster.core.errors import ConfigError
from shoal_cluster.repository import locks

PARAMETER = "EXECUTION_ENV_PATH"

_OWN_PYTHON = f"python{sys.version_info.major}.{sys.version_info.minor}"
# The instance itself runs on these, and a process cannot hold two copies of them.
_SHARED = frozenset(
    [
        "google",
        "grpc",
        "ml_dtypes",
        "msgspec",
        "numpy",
        "psutil",
        "ray",
        "shoal",
        "shoal_cluster",
        "shoal_protos",
        "uvloop",
    ]
)
_log = logging.getLogger(__name__)


def activate(written: str, model_folder: Path, unpacked_in: Path) -> None:
    """Raises ConfigError if the environment is missing, or is for another version of Python."""
    path = Path(written.strip().replace("$$TRITON_MODEL_DIRECTORY", str(model_folder)))
    try:
        root = path if path.is_dir() else _unpack(path, unpacked_in)
    except (OSError, EOFError, tarfile.TarError) as error:
        raise ConfigError(f"{PARAMETER}: {path} is neither a folder nor a readable tar archive: {error}") from None
    found = sorted({packages.parent.resolve().name for packages in root.glob("lib/python3*/site-packages")})
    if _OWN_PYTHON not in found:
        has = f"is for {' and '.join(found)}" if found else "has no lib/python3.N/site-packages"
        raise ConfigError(f"{PARAMETER}: {path} {has}, but the server runs {_OWN_PYTHON}; pack it for that version")
    os.environ["PATH"] = f"{root / 'bin'}{os.pathsep}{os.environ.get('PATH', '')}"
    prefer_packages(root / "lib" / _OWN_PYTHON / "site-packages")


def prefer_packages(folder: Path) -> None:
    """Puts a folder of packages before the server's, including those that Ray has imported already."""
    known = set(sys.path)
    site.addsitedir(str(folder))
    sys.path.sort(key=known.__contains__)
    tops = {path.name.partition(".")[0] for path in folder.iterdir() if path.suffix in ("", ".py", ".so")}
    for name in [name for name in sys.modules if name.partition(".")[0] in tops - _SHARED - sys.stdlib_module_names]:
        del sys.modules[name]
    for name in ("numpy", "protobuf", "grpcio"):
        versions = [distribution.version for distribution in metadata.distributions(name=name)]
        if len(set(versions)) > 1:
            _log.warning("the model's environment has %s %s, but it gets the server's, %s", name, *versions[:2])


def _unpack(archive: Path, parent: Path) -> Path:
    """Unpacks an archive once for all the instances on a node, and deletes the copies that none of them uses."""
    status = archive.stat()
    parent.mkdir(parents=True, exist_ok=True)
    root = parent / hashlib.sha256(f"{archive} {status.st_size} {status.st_mtime_ns}".encode()).hexdigest()[:16]
    with locks.exclusive(parent):
        for other in set(parent.iterdir()) - {root}:
            with contextlib.suppress(BlockingIOError), locks.exclusive(other, wait=False):
                shutil.rmtree(other)
        if not root.exists():
            with tarfile.open(archive) as packed:
                packed.extractall(parent / "draft", filter="tar")
            (parent / "draft").rename(root)
        locks.share(root)  # It is held until this process ends.
    return root
