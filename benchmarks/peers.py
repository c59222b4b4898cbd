"""Installs the programs that Shoal is compared with or driven by, under .peers/."""

import os
import platform
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parent.parent
PEERS = ROOT / ".peers"
_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"


def triton() -> tuple[list[str], dict[str, str]]:
    """Returns the command and environment of Triton 2.51, which needs Python 3.11 or 3.12 with a shared libpython."""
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
    command.append(f"--cache-directory={home}/caches")
    return command, os.environ | environment


def mosec() -> str:
    """Returns the path of a Python interpreter that has mosec 0.9.8."""
    if not (PEERS / "mosec/bin/mosec").exists():
        _run(sys.executable, "-m", "venv", PEERS / "mosec")
        _run(PEERS / "mosec/bin/pip", "install", "--quiet", "mosec==0.9.8", "numpy")
    return str(PEERS / "mosec/bin/python")


def infinity() -> str:
    """Returns the program of Infinity 0.0.78, whose ONNX engine needs these older libraries."""
    if not (PEERS / "infinity/bin/infinity_emb").exists():
        wanted = ["infinity-emb[torch,server]==0.0.78", "optimum[onnxruntime]==1.24.0", "transformers<4.49"]
        wanted.append("pyarrow<21")  # Later ones refuse the NumPy that Infinity asks for.
        _run(sys.executable, "-m", "venv", PEERS / "infinity")
        _run(PEERS / "infinity/bin/pip", "install", "--quiet", "--no-compile", "torch==2.13.0", *wanted)
    return str(PEERS / "infinity/bin/infinity_emb")


def perf_analyzer() -> list[str]:
    """Returns the command of perf_analyzer 2.60. If glibc is too old for it, micromamba installs a newer one."""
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


def from_debian(package: str) -> Path:
    """Returns the folder into which a package has been unpacked. It is not installed, so no service starts."""
    if not (PEERS / package).exists():
        with tempfile.TemporaryDirectory() as folder:
            subprocess.run(["apt-get", "download", "--quiet", package], cwd=folder, check=True)
            PEERS.mkdir(exist_ok=True)
            _run("dpkg-deb", "--extract", *Path(folder).glob("*.deb"), PEERS / package)
    return PEERS / package


def prometheus() -> Path:
    return from_debian("prometheus") / "usr/bin"


def grpc_js() -> Path:
    """Returns a folder from which Node can load its gRPC client."""
    if not (PEERS / "grpc-js/node_modules/@grpc").exists():
        _run("npm", "install", "--silent", "--no-audit", "--prefix", PEERS / "grpc-js", "@grpc/grpc-js@1")
    return PEERS / "grpc-js"


def from_conda_forge(name: str, *packages: str) -> Path:
    """Installs packages from conda-forge if they are missing, and returns the folder of their programs."""
    if not (PEERS / name / "bin").exists():
        _run("micromamba", "create", "-qy", "-p", PEERS / name, "-c", "conda-forge", *packages)
    return PEERS / name / "bin"


def _run(*command: object) -> None:
    subprocess.run(list(map(str, command)), check=True)
