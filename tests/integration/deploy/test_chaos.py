import subprocess
import sys

import pytest

from tests.support.models import ROOT


@pytest.mark.long
@pytest.mark.timeout(400)
@pytest.mark.parametrize("engine", ["sqlite", "redis"])
def test_one_fault_of_each_kind_loses_and_doubles_no_step(engine):
    run = subprocess.run(
        [sys.executable, "-m", "benchmarks.chaos", "--faults=12", f"--engine={engine}"],
        cwd=ROOT,
        stdout=subprocess.PIPE,
        text=True,
    )
    assert "0 lost, 0 doubled, 0 wrong, 0 stateless errors" in run.stdout and run.returncode == 0
    assert run.stdout.count("| SIG") == 9
