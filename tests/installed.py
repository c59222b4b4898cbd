"""`python -m tests.installed PATH` serves the example models with that `shoal` command, from outside the checkout."""

import os
import shutil
import sys
import tempfile
from pathlib import Path

from tests.support.models import ROOT
from tests.support.serving import Served


def main(command):
    with tempfile.TemporaryDirectory() as folder:
        repository = shutil.copytree(ROOT / "configs/models", Path(folder, "models"))
        environment = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}  # Otherwise each process would compile Ray anew.
        with Served(repository, command=[Path(command).absolute()], cwd=folder, env=environment) as server:
            assert server.y("doubler", 21) == 42


if __name__ == "__main__":
    main(sys.argv[1])
