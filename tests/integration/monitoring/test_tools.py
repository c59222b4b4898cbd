"""grpcurl and `shoal bench`."""

import json
import re
import shutil
import subprocess

import pytest

from benchmarks import peers
from tests.support.serving import shoal


@pytest.mark.skipif(not shutil.which("micromamba"), reason="grpcurl comes from conda-forge")
def test_grpcurl_finds_and_calls_upstreams_services(server):
    def grpcurl(*arguments, data=None):
        command = [peers.from_conda_forge("grpcurl", "grpcurl") / "grpcurl", "-plaintext"]
        return subprocess.check_output(
            [*command, *(["-d", json.dumps(data)] if data else []), server.grpc, *arguments], text=True
        )

    assert {"inference.GRPCInferenceService", "tensorflow.serving.PredictionService"} < set(grpcurl("list").split())
    assert "rpc ModelStreamInfer ( stream" in grpcurl("describe")
    x = {"name": "x", "datatype": "FP32", "shape": [1, 1], "contents": {"fp32_contents": [2]}}
    reply = grpcurl("inference.GRPCInferenceService/ModelInfer", data={"model_name": "probe", "inputs": [x]})
    assert json.loads(reply)["outputs"][0]["name"] == "y"
    asked = {"model_spec": {"name": "probe"}, "metadata_field": ["signature_def"]}
    assert "DT_FLOAT" in grpcurl("tensorflow.serving.PredictionService/GetModelMetadata", data=asked)
    assert "Example examples" in grpcurl("describe", "shoal.serving.Input.Plain")


@pytest.mark.parametrize("model", ["probe", "sum"])
def test_bench_sweeps_the_clients_and_shows_the_batches(server, model):
    run = shoal("bench", model, f"--url={server.http}", "--concurrency=1,3", "--seconds=0.2")
    rows = [line.split() for line in run.stdout.splitlines() if re.match(r"\d", line)]
    assert [row[0] for row in rows] == ["1", "3"] and rows[0][-2:] == ["1.0", "1"], run.stderr


def test_bench_passes_on_what_the_server_says_of_its_inputs(server):
    run = shoal("bench", "probe", f"--url={server.http}", "--shape=x:2,2")
    assert run.returncode == 1 and "unexpected shape for input 'x'" in run.stderr
