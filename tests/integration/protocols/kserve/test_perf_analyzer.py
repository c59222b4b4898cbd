import platform
import shutil
import subprocess

import pytest

from benchmarks import peers


@pytest.mark.skipif(
    platform.machine() != "x86_64" or not (shutil.which("micromamba") or platform.libc_ver()[1] >= "2.38"),
    reason="perf_analyzer needs x86-64, and glibc 2.38 or micromamba",
)
@pytest.mark.parametrize(
    "flags",
    ["-i http", "-i http --input-tensor-format json --output-tensor-format json", "-i grpc --streaming --async"],
)
def test_perf_analyzer_measures_a_model_and_reads_its_statistics(server, flags):
    url = server.http if "http" in flags else server.grpc
    bounded = "--concurrency-range 4 --request-count 200"
    command = [*peers.perf_analyzer(), "-m", "negate", "-u", url, *flags.split(), *bounded.split()]
    before = server.statistics("negate")["inference_count"]
    run = subprocess.run(command, capture_output=True, text=True, timeout=100)
    assert run.returncode == 0, run.stdout + run.stderr
    assert "Throughput:" in run.stdout and "Server:" in run.stdout
    assert server.statistics("negate")["inference_count"] == before + 200
