"""Gives a Python model the packages in its requirements.txt, on top of the server's."""

import contextlib
import hashlib
import logging
import re
import shutil
import subprocess
import sys
import tempfile
from collections import deque
from importlib import metadata
from pathlib import Path

from packaging.utils import canonicalize_name

from shoal_cluster.core.errors import ConfigError
from shoal_cluster.instance.packed_environment import prefer_packages
from shoal_cluster.repository import locks
from shoal_cluster.repository.revision import REQUIREMENTS, Revision

# The instance itself runs on these, so a model that needs another version of one is refused by the resolver.
_FIXED = ("grpcio", "ml-dtypes", "msgspec", "numpy", "protobuf", "psutil", "ray", "uvloop")
_KEPT_UNUSED = 8
_ERROR_LINES = 20
_log = logging.getLogger(__name__)


def activate(revision: Revision, model_folder: Path, parent: Path) -> None:
    """Builds the packages once for all the instances on a node. A version's file goes before its model's."""
    paths = (model_folder / revision.folder / REQUIREMENTS, model_folder / REQUIREMENTS)
    if (path := next(filter(Path.is_file, paths), None)) is None:
        return
    installed: dict[str, str] = {
        canonicalize_name(d.name): d.version for d in reversed(list(metadata.distributions())) if d.name
    }
    # A file that includes others, or names a local package, depends on more than its own text.
    text, files = path.read_bytes(), revision.files
    included = files if re.search(rb"(?m)^\W*(-|\./)|\.whl|\.tar|file:", text.replace(b"\0", b"")) else []
    key = repr((text, included, sorted(installed.items()), sys.version))
    entry = parent / hashlib.sha256(key.encode()).hexdigest()[:16]
    parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with locks.exclusive(parent):
        entry.mkdir(exist_ok=True)
        locks.share(entry)  # It is held until this process ends.
        entry.touch()
        (entry / "builder").touch()
        for old in sorted(parent.iterdir(), key=lambda folder: -folder.stat().st_mtime)[_KEPT_UNUSED:]:
            with contextlib.suppress(BlockingIOError), locks.exclusive(old, wait=False):
                shutil.rmtree(old)
    with locks.exclusive(entry / "builder"):
        if not (entry / "packages").exists():
            with tempfile.TemporaryDirectory(dir=entry) as draft:
                _build(path, installed, Path(draft)).rename(entry / "packages")
    prefer_packages(entry / "packages")


def _build(requirements: Path, installed: dict[str, str], draft: Path) -> Path:
    """Resolves with a preference for the server's versions, and installs only what the server lacks."""
    pins = {name: f"{name}=={version}" for name, version in installed.items()}
    fixed, resolved, packages = draft / "fixed.txt", draft / "resolved.txt", draft / "packages"
    fixed.write_text("\n".join(pins[name] for name in _FIXED if name in pins))
    resolved.write_text("\n".join(pins.values()))
    _log.info("installing the packages of %s", requirements)
    plain = ["--no-header", "--no-annotate", "--emit-index-url", "--emit-find-links"]
    _uv(requirements, "compile", requirements.name, f"--constraints={fixed}", f"--output-file={resolved}", *plain)
    resolved.write_text("\n".join(line for line in resolved.read_text().splitlines() if line not in pins.values()))
    packages.mkdir()
    _uv(requirements, "install", "--no-deps", f"--requirements={resolved}", f"--target={packages}")
    return packages


def _uv(requirements: Path, *arguments: str) -> None:
    command = [sys.executable, "-P", "-m", "uv", "pip", *arguments, f"--python={sys.executable}", "--color=never"]
    said: deque[str] = deque(maxlen=_ERROR_LINES)
    with subprocess.Popen(
        command, cwd=requirements.parent, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
    ) as process:
        for line in process.stderr or ():
            said.append(line.strip())
            _log.info("uv: %s", said[-1])
    if process.returncode:
        raise ConfigError(f"{requirements} cannot be installed: {' '.join(said)}")
