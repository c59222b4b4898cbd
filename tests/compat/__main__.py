"""`python -m tests.compat` installs each environment, and then runs the smoke suite in it."""

import argparse
import os
import subprocess
import sys

from huggingface_hub import hf_hub_download

from benchmarks.peers import ROOT
from tests.compat.environments import ENVIRONMENTS, check_extras

# The first file is not named test_*.py, so that `make test` does not collect it.
SUITE = [
    "tests/compat/smoke.py",
    "tests/unit/runtime/test_ray_internals.py",
    "tests/unit/transports/test_grpc_server.py",
]


def install(environments):
    for environment in environments:
        environment.install()
        print(f"Installed {environment.name}: {environment.describe()}", flush=True)
    check_extras()
    for model in ("Xenova/all-MiniLM-L6-v2", "distilbert/distilgpt2"):
        hf_hub_download(model, "tokenizer.json")


def passes(environment, pytest_arguments):
    if not environment.python.exists():
        sys.exit(f"the {environment.name} environment is not installed; run with --only=install first")
    # The suite starts dozens of processes, and each would otherwise compile Ray's modules anew.
    variables = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
    command = [environment.python, "-m", "pytest", "-q", "--tb=short", *SUITE, *pytest_arguments]
    return subprocess.run(command, cwd=ROOT, env=variables).returncode == 0


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.compat", epilog="Other arguments go to pytest.")
    parser.add_argument("--environment", action="append", choices=ENVIRONMENTS, help="the default is all of them")
    parser.add_argument("--only", choices=["install", "run"], help="running needs no network")
    options, pytest_arguments = parser.parse_known_args()
    environments = [ENVIRONMENTS[name] for name in options.environment or ENVIRONMENTS]
    if options.only != "run":
        install(environments)
    if options.only != "install":
        results = {environment: passes(environment, pytest_arguments) for environment in environments}
        for environment, passed in results.items():
            print("passed" if passed else "FAILED", f"{environment.name}: {environment.describe()}")
        sys.exit(not all(results.values()))


if __name__ == "__main__":
    main()
