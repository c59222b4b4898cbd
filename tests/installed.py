"""`python -m tests.installed REQUIREMENT` installs a wheel or a git URL afresh and serves with it."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.models import ROOT
from tests.support.serving import Served


def main(requirement):
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([sys.executable, "-m", "venv", f"{folder}/venv"], check=True)
        install = [
            f"{folder}/venv/bin/pip",
            "install",
            "--quiet",
            "--constraint",
            ROOT / "constraints.txt",
            requirement,
        ]
        subprocess.run(install, check=True)
        repository = shutil.copytree(ROOT / "configs/models", Path(folder, "models"))
        with Served(repository, command=[f"{folder}/venv/bin/shoal"], cwd=folder) as server:
            assert server.y("doubler", 21) == 42


if __name__ == "__main__":
    main(sys.argv[1])
