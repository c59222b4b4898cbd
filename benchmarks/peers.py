"""Installs the programs that Shoal is compared with or driven by, under .peers/."""

import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent
PEERS = ROOT / ".peers"
_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"


def triton() -> tuple[list[str], dict[str, str]]:
    """The command and environment of Triton 2.51. It needs Python 3.11 or 3.12 with a shared libpython."""
    venv = PEERS / "triton"
    home = venv / f"lib/python{_PYTHON}/site-packages/pytriton/tritonserver"
    stub = home / "backends/python/triton_python_backend_stub"
    if not (venv / "installed").exists():
        _run(sys.executable, "-m", "venv", venv)
        _run(venv / "bin/pip", "install", "--quiet", "nvidia-pytriton==0.7.0", "onnxruntime==1.32.0")
        shutil.copy(home / "python_backend_stubs" / _PYTHON / stub.name, stub)
        stub.chmod(0o755)
        (venv / "installed").touch()
    # The stub finds its packages through PATH.
    environment = {"PATH": f"{venv}/bin:{os.environ['PATH']}", "LD_LIBRARY_PATH": f"{sys.base_prefix}/lib"}
    command = [f"{home}/bin/tritonserver", f"--backend-directory={home}/backends", "--allow-metrics=false"]
    return command, os.environ | environment


def mosec() -> str:
    """The folder that holds mosec 0.9.8."""
    if not (PEERS / "mosec").exists():
        _run(sys.executable, "-m", "pip", "install", "--quiet", "--target", PEERS / "mosec", "mosec==0.9.8")
    return str(PEERS / "mosec")


def perf_analyzer() -> list[str]:
    """The command of perf_analyzer 2.60. Where glibc is older than it needs, micromamba brings a newer one."""
    program, libraries = PEERS / "perf_analyzer/perf_analyzer/bin/perf_analyzer", PEERS / "glibc"
    if not program.exists():
        wheel = ["--platform=manylinux_2_38_x86_64", "--no-deps", "perf-analyzer==2.60.0"]
        _run(sys.executable, "-m", "pip", "install", "--quiet", "--target", PEERS / "perf_analyzer", *wheel)
    if tuple(map(int, platform.libc_ver()[1].split("."))) >= (2, 38):
        return [str(program)]
    system = libraries / "x86_64-conda-linux-gnu/sysroot/lib64"
    if not system.exists():
        _run("micromamba", "create", "-qy", "-p", libraries, "-c", "conda-forge", "sysroot_linux-64=2.39", "libstdcxx")
    path = f"{system}:{libraries}/lib:/usr/lib/x86_64-linux-gnu"
    return [f"{system}/ld-linux-x86-64.so.2", "--library-path", path, str(program)]


def _run(*command: object) -> None:
    subprocess.run(list(map(str, command)), check=True)
