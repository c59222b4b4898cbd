"""Builds the Python environments of the smoke suite under .peers/, with uv."""

import re
import subprocess
import sys
import tomllib
from dataclasses import dataclass

from benchmarks.peers import PEERS, ROOT, from_conda_forge

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
_UV = "uv==0.13.15"


@dataclass(frozen=True)
class Environment:
    """A version of Python, and the releases that are installed in it beside Shoal and its examples."""

    name: str
    python_version: str
    oldest: tuple[str, ...]
    """The packages that are held at the lower bound in pyproject.toml."""
    newest: tuple[str, ...]
    """The packages that are held at their newest release, so that a conflict cannot select an older one unnoticed."""
    pins: tuple[str, ...] = ()
    """Requirements for other exact releases."""

    @property
    def python(self):
        return PEERS / f"compat-{self.name}/bin/python"

    def install(self):
        """Builds the environment anew, with a wheel of the checkout as it is now."""
        _uv("venv", "--clear", "--python", _interpreter(self.python_version), self.python.parents[1])
        pins = [*map(oldest_release, self.oldest), *map(newest_release, self.newest), *self.pins]
        requirements = [f"{ROOT}[examples]", "pytest", "pytest-timeout", "pytest-xdist", *pins]
        _uv("pip", "install", "--python", self.python, "--reinstall-package=shoal", *requirements)

    def describe(self):
        """Returns the installed versions of Python and of the packages that the environments vary."""
        code = (
            "import importlib.metadata as m, platform, sys;"
            "print('Python', platform.python_version(), *(f'{name} {m.version(name)}' for name in sys.argv[1:]))"
        )
        names = dict.fromkeys(["ray", "grpcio", "protobuf", "tritonclient", "tokenizers", *self.newest])
        return subprocess.check_output([self.python, "-c", code, *names], text=True).strip()


ENVIRONMENTS = {
    environment.name: environment
    for environment in (
        Environment("oldest", "3.11", oldest=("ray", "grpcio"), newest=("transformers", "tritonclient")),
        # Ray 2.58 opens a replica's port as later releases do, but lacks their surge and one of their dependencies.
        Environment("between", "3.13", oldest=("grpcio",), newest=(), pins=("ray==2.58.0",)),
        Environment("newest", "3.13", oldest=(), newest=("ray", "grpcio", "tokenizers", "tritonclient")),
    )
}


def oldest_release(package):
    """Returns a requirement for the oldest release that pyproject.toml accepts."""
    bound = re.search(rf"^{package}(?:\[\w+\])?>=([\d.]+)", "\n".join(PROJECT["dependencies"]), re.M)[1]
    return f"{package}=={bound}"


def newest_release(package):
    return _resolve([package], "--no-deps").strip()


def check_extras():
    """Raises unless all extras resolve beside the newest transformers, in each environment and as pinned for CI."""
    requirements = [f"{ROOT}[{','.join(PROJECT['optional-dependencies'])}]", newest_release("transformers")]
    _resolve(requirements, f"--constraint={ROOT / 'constraints.txt'}", "--python-version=3.11")
    for environment in ENVIRONMENTS.values():
        pins = [*map(oldest_release, environment.oldest), *environment.pins]
        _resolve([*requirements, *pins], f"--python-version={environment.python_version}")
    print(f"Every extra resolves beside {requirements[1]}.")


def _resolve(requirements, *options):
    return _uv("pip", "compile", "-", "--no-header", "--no-annotate", *options, input="\n".join(requirements))


def _interpreter(version):
    if sys.version.startswith(f"{version}."):
        return sys.executable
    name = f"python{version}"
    return from_conda_forge(name, f"python={version}") / name


def _uv(*arguments, **options):
    program = PEERS / "uv/bin/uv"
    if not program.exists():
        subprocess.run([sys.executable, "-m", "pip", "install", "--quiet", "--target", PEERS / "uv", _UV], check=True)
    command = [program, "--quiet", "--system-certs", "--no-python-downloads", *arguments]
    return subprocess.check_output(list(map(str, command)), text=True, **options)
