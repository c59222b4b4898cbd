"""Runs the scripts of examples/."""

import subprocess
import sys

from tests.support.models import ROOT


def example(name, *arguments):
    command = [sys.executable, ROOT / "examples" / name, *arguments]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
