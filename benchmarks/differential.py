"""Sends the same requests to Shoal and to real Triton, on the same Python-backend repository.

It fails on a difference that docs/triton.md does not list, and on a listed one that no longer occurs.
"""

import json
import queue
import re
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import requests
import tritonclient.grpc
from grpc import RpcError
from tritonclient.grpc import service_pb2
from tritonclient.utils import InferenceServerException

from benchmarks import servers
from tests.support.clients import ONE, Router, error_of, infer, inputs_for
from tests.support.models import ROOT, XY, write_model
from tests.support.pipelines import CALLER, DECOUPLED, REPEAT, ensemble
from tests.support.stateful import CONTROLS, sequences
from tests.support.streaming import ITERATIVE, ITERATIVE_CONFIG
from tests.support.triton_models import CORNERS, TOLD, attempt, tell
from tests.support.waiting import eventually

ECHO = """
    import json
    import numpy as np
    import triton_python_backend_utils as pb

    class TritonPythonModel:
        def execute(self, requests):
            return [self.answer(request, json.loads(request.parameters())) for request in requests]

        def answer(self, request, asked):
            if "raise" in asked:
                raise ValueError("boom")
            if "refuse" in asked:
                return pb.InferenceResponse(error=pb.TritonError("no", pb.TritonError.INVALID_ARG))
            x = pb.get_input_tensor_by_name(request, "x").as_numpy()
            seen = {t.name(): t.as_numpy().tolist() for t in request.inputs()}
            facts = repr([sorted(seen.items()), sorted(asked.items()), request.request_id(), request.flags()])
            y = x.astype(np.int64) if "wrong_type" in asked else x
            return pb.InferenceResponse([pb.Tensor("y", y), pb.Tensor("facts", np.array([[facts]] * len(x), object))])
"""
FACTS = 'output { name: "facts" data_type: TYPE_STRING dims: 1 }\n'
CPU = "instance_group { kind: KIND_CPU }\n"
TYPES = {"BOOL": [True], "UINT64": [2**64 - 1], "INT8": [-128], "FP64": [0.1], "BYTES": ["é"]}
FLAGS = ("--cache-config=local,size=1048576", "--rate-limit=execution_count", "--http-header-forward-pattern=^x-")
MODULE_NAMES = ["MetricFamily", "load_model", "unload_model", "PreferredMemory"]
IN_A_PROCESS = """import multiprocessing
process = multiprocessing.Process(target=lambda: call("echo").exec())
process.start()
process.join(20)
result = process.exitcode"""
TWO_FAMILIES = """self.kept = [family("sizes", text, "HISTOGRAM") for text in ("first", "second")]
self.kept.append(self.kept[1].Metric(labels={}, buckets=[0.5, 1.0]))
self.kept[2].observe(1)"""
Case = Callable[[Router], object]


def write_repository(folder: Path) -> Path:
    python, labelled = 'backend: "python"' + CPU, XY.replace('"y"', '"y" label_filename: "labels.txt"')
    write_model(
        folder, "echo", python + labelled + FACTS + "dynamic_batching {}", ECHO, files={"labels.txt": b"a\nb\n"}
    )
    for name in TYPES:
        write_model(folder, name, python + XY.replace("FP32", name.replace("BYTES", "STRING")) + FACTS, ECHO)
    reshaped = XY.replace("dims: -1", "dims: 4 reshape { shape: [2, 2] }")
    write_model(folder, "reshaped", python + reshaped + FACTS, ECHO)
    write_model(folder, "steps", python + XY + FACTS + sequences(CONTROLS, "direct {}"), ECHO)
    write_model(folder, "repeat", python + XY + DECOUPLED, REPEAT)
    write_model(folder, "caller", python + XY, CALLER)
    write_model(folder, "corners", 'backend: "python" instance_group { kind: KIND_CPU count: 4 }' + XY + TOLD, CORNERS)
    write_model(folder, "iterative", python + XY + ITERATIVE_CONFIG, ITERATIVE)
    write_model(folder, "cached", python + XY + "response_cache { enable: true }", CORNERS)
    limited = 'backend: "python" instance_group { kind: KIND_CPU rate_limiter { resources { name: "r" count: 2 } } }'
    write_model(folder, "limited", limited + XY, CORNERS)
    chains = {"chain": ["echo x>a", "echo a>y"], "streamed": ["repeat x>a", "echo a>y"], "around": ["limited x>y"]}
    optional = 'input { name: "z" data_type: TYPE_FP32 dims: 1 optional: true }'
    write_model(folder, "optional", python + XY + FACTS + optional, ECHO)
    for name, steps in chains.items():
        (write_model(folder, name, ensemble(*steps)) / "1/model.py").unlink()
    return folder


def http(path: str, body: object = None, **headers: str) -> Case:
    """Returns a case that sends one HTTP request. Errors are compared by status, as each server has its own wording."""

    def run(server: Router) -> object:
        response = server.get(path) if body is None else server.post(path, body, headers=headers)
        if not response.ok or not response.content:
            return response.status_code
        if "event-stream" in response.headers.get("Content-Type", ""):
            return [json.loads(event) for event in re.findall(r"data: (.*)", response.text)]
        length = int(response.headers.get("Inference-Header-Content-Length", len(response.content)))
        parsed = json.loads(response.content[:length])
        if isinstance(parsed, dict) and "outputs" in parsed:
            parsed["outputs"].sort(key=lambda output: output["name"])
        return parsed, sorted(response.content[length:])

    return run


def post(model: str, data: object = (1, 2), datatype: str = "FP32", shape: object = None, **more: object) -> Case:
    tensor = {"name": "x", "datatype": datatype, "shape": shape or [1, len(data)], "data": data}
    return http(f"/v2/models/{model}/infer", {"inputs": [tensor], **more})


def grpc(model: str, x: np.ndarray = ONE, **options: object) -> Case:
    def run(server: Router) -> object:
        try:
            response = infer(server.grpc_client(), model, {"x": x}, **options).get_response()
        except InferenceServerException as error:
            return error.status()
        outputs = zip(map(str, response.outputs), response.raw_output_contents, strict=True)
        return response.id, response.model_name, response.model_version, sorted(outputs), sorted(response.parameters)

    return run


def stream(model: str, count: int, **options: object) -> Case:
    def run(server: Router) -> object:
        client, replies = server.grpc_client(), queue.Queue()
        client.start_stream(lambda result, error: replies.put(result))
        client.async_stream_infer(model, inputs_for(tritonclient.grpc, {"x": ONE * count}), **options)
        client.stop_stream()
        responses = [result and result.get_response() for result in replies.queue]
        return [
            r and (list(r.raw_output_contents), r.parameters["triton_final_response"].bool_param) for r in responses
        ]

    return run


def config(model: str, *keys: str) -> Case:
    return lambda server: {key: server.get(f"/v2/models/{model}/config").json().get(key) for key in keys}


def told(what: str, **headers: str) -> Case:
    return lambda server: tell(server, "corners", what, **headers)


def attempted(code: str, words: int = 0) -> Case:
    """Returns a case that runs statements inside a model, and compares their result or its first words."""
    return lambda server: attempt(server, code).split()[:words] if words else attempt(server, code)


def http_message(path: str, body: object, words: int) -> Case:
    def run(server: Router) -> object:
        return server.post(path, body).json()["error"].removeprefix("[request id: <id_unknown>] ").split()[:words]

    return run


def parameter_message(words: int, **parameters: object) -> Case:
    tensor = {"name": "x", "datatype": "FP32", "shape": [1, 1], "data": [1]}
    return http_message("/v2/models/echo/infer", {"inputs": [tensor], "parameters": parameters}, words)


def grpc_parameter_message(server: Router) -> object:
    request = service_pb2.ModelInferRequest(model_name="echo", raw_input_contents=[bytes(4)])
    request.inputs.add(name="x", datatype="FP32", shape=[1, 1])
    request.parameters["priority"].string_param = "high"
    try:
        with server.grpc_client() as client:
            return client._client_stub.ModelInfer(request)
    except RpcError as error:
        return error.details().split()[:7]


def ensemble_labels(server: Router) -> object:
    outputs = [tritonclient.grpc.InferRequestedOutput("y", class_count=2)]
    return infer(server.grpc_client(), "chain", {"x": np.float32([[0, 1]])}, outputs=outputs).as_numpy("y").tolist()


def metric_lines(server: Router) -> object:
    attempt(server, TWO_FAMILIES)
    page = eventually(lambda: "sizes_count" in (text := requests.get(f"http://{server.metrics}/metrics").text) and text)
    return sorted(line for line in page.splitlines() if re.match("(# [A-Z]+ )?sizes", line))


def cache_counts(server: Router) -> object:
    answers = [server.y("cached", x) for x in (1, 1, 2)]
    counted = server.statistics("cached")
    return (
        answers,
        counted["execution_count"],
        [counted["inference_stats"][k]["count"] for k in ("cache_hit", "cache_miss")],
    )


def message(model: str, words: int, x: np.ndarray = ONE, name: str = "x", **options: object) -> Case:
    """Returns a case that compares the first words of an error, on which clients match."""

    def run(server: Router) -> object:
        text = error_of(infer, server.grpc_client(), model, {name: x}, **options)[1]
        return text.removeprefix("[request id: <id_unknown>] ").split()[:words]

    return run


def asking(**parameters: object) -> dict[str, object]:
    return {"parameters": parameters}


CASES: dict[str, Case] = {
    "live": http("/v2/health/live"),
    "ready": http("/v2/health/ready"),
    "model-ready": http("/v2/models/echo/versions/1/ready"),
    "unknown-model-ready": http("/v2/models/nope/ready"),
    "unknown-path": http("/v2/nope"),
    "wrong-method": http("/v2/models/echo/infer"),
    **{f"metadata-{name}": http(f"/v2/models/{name}") for name in ("echo", "reshaped", "steps", "chain", "nope")},
    "config": config(
        "echo", "name", "backend", "input", "output", "version_policy", "dynamic_batching", "instance_group"
    ),
    "config-sequence": config("steps", "sequence_batching"),
    "config-decoupled-ensemble": config("streamed", "model_transaction_policy"),
    "index": http("/v2/repository/index", {}),
    "load-not-allowed": http("/v2/repository/models/echo/load", {}),
    "infer": post("echo", id="mine", **asking(a=True, b=-1, c="é", d=0.5, priority=1)),
    "nested-data": post("echo", [[1, 2], [3, 4]], shape=[2, 2]),
    "one-output": post("echo", outputs=[{"name": "y"}]),
    "binary-output": post("echo", outputs=[{"name": "y", **asking(binary_data=True)}]),
    "all-binary": post("echo", **asking(binary_data_output=True)),
    "all-binary-named": post("echo", outputs=[{"name": "y"}], **asking(binary_data_output=True)),
    "raw-body": http("/v2/models/reshaped/infer", bytes(16), **{"Inference-Header-Content-Length": "0"}),
    "classification": post("echo", [0.25, 0.5, 0.125], outputs=[{"name": "y", **asking(classification=3)}]),
    "reshape": post("reshaped", [1, 2, 3, 4]),
    **{f"type-{name}": post(name, values, name) for name, values in TYPES.items()},
    "int8-out-of-range": post("INT8", [300], "INT8"),
    "int8-fraction": post("INT8", [1.5], "INT8"),
    "malformed-json": http("/v2/models/echo/infer", b"{"),
    "too-few-values": post("echo", shape=[1, 3]),
    "unknown-model": post("nope"),
    "unknown-version": post("echo/versions/2"),
    "unknown-output": post("echo", outputs=[{"name": "nope"}]),
    "wrong-type": post("echo", datatype="INT32"),
    "wrong-shape": post("reshaped"),
    "batch-too-large": post("echo", [1] * 9, shape=[9, 1]),
    "no-inputs": http("/v2/models/echo/infer", {"inputs": []}),
    "reserved-parameter": post("echo", **asking(triton_x=1)),
    "model-raises": post("echo", **asking(**{"raise": 1})),
    "model-refuses": post("echo", **asking(refuse=1)),
    "output-contradicts-config": post("echo", **asking(wrong_type=1)),
    "step-without-id": post("steps"),
    "step-without-start": grpc("steps", sequence_id=5),
    "step-start": grpc("steps", sequence_id=5, sequence_start=True),
    "step-end": grpc("steps", sequence_id=5, sequence_end=True),
    "step-after-end": grpc("steps", sequence_id=5),
    "step-string-id": grpc("steps", sequence_id="five", sequence_start=True),
    "grpc": grpc("echo", request_id="mine", parameters={"a": 1}),
    "grpc-unknown-model": grpc("nope"),
    "grpc-wrong-shape": grpc("reshaped"),
    "grpc-model-raises": grpc("echo", parameters={"raise": 1}),
    "grpc-decoupled": grpc("repeat"),
    "ensemble": post("chain"),
    "ensemble-error": post("chain", **asking(refuse=1)),
    "call": post("caller", **asking(target="chain")),
    "call-async": post("caller", **asking(target="echo", how="twice")),
    "call-decoupled": post("caller", [4], **asking(target="repeat", how="stream")),
    "call-unknown-model": post("caller", **asking(target="nope")),
    "stream": stream("chain", 1),
    "stream-decoupled": stream("repeat", 3),
    "stream-empty-final": stream("repeat", 1, enable_empty_final_response=True),
    "stream-error": stream("repeat", 3, parameters={"fail_at": 1}),
    "stream-ensemble": stream("streamed", 3, parameters={"final_at": 2}),
    "iterative-sequence": stream("iterative", 3),
    "decoupled-infer": post("repeat"),
    "generate": http("/v2/models/echo/generate", {"x": [1, 2], "a": 1}),
    "generate-several": http("/v2/models/repeat/generate", {"x": 2}),
    "generate-stream": http("/v2/models/repeat/generate_stream", {"x": 3}),
    "generate-stream-error": http("/v2/models/repeat/generate_stream", {"x": 3, "fail_at": 1}),
    "generate-stream-first-error": lambda server: (
        server.post("/v2/models/repeat/generate_stream", {"x": 3, "fail_at": 0}).headers["Content-Type"].split(";")[0]
    ),
    "main-thread": told("[threading.current_thread() is threading.main_thread(), self.has_loop, sys.argv[1:]]"),
    "model-config": told("self.config"),
    "module-names": told(f"[name for name in {MODULE_NAMES} if hasattr(pb, name)]"),
    "is-model-ready": told("[pb.is_model_ready('echo'), pb.is_model_ready('echo', '1')]"),
    "custom-metric": told("self.calls.value() > 0"),
    "metric-lines": metric_lines,
    "metric-other-kind": attempted("kept = family('a'); family('a', kind='GAUGE')", 4),
    "metric-family-deleted": attempted("family('b').Metric(labels={}).increment(1)", 15),
    "ensemble-labels": ensemble_labels,
    "two-responses": post("corners", outputs=[{"name": "y"}], **asking(do="twice", catch=True)),
    "call-second-loop": attempted("found = call('repeat').exec(decoupled=True); result = values(found), values(found)"),
    "call-in-a-process": attempted(IN_A_PROCESS),
    "call-float-id": attempted("call('echo', correlation_id=1.5)"),
    "call-empty-input": attempted("call('echo', inputs=[None])"),
    "words-call-parameter": attempted("call('echo', parameters={'a': [1]})", 6),
    "words-call-unknown": attempted("result = values([call('nope').exec()])[0]", 18),
    "words-call-decoupled": attempted("result = values([call('repeat').exec()])[0]", 12),
    "words-call-refused": attempted("result = values([call('echo', inputs=[]).exec()])[0]", 7),
    "words-missing-input": http_message("/v2/models/echo/infer", {"inputs": []}, 30),
    "words-missing-optional": http_message("/v2/models/optional/infer", {"inputs": []}, 30),
    "words-generate": http_message("/v2/models/repeat/generate", {"x": 2}, 9),
    "words-parameter-type": parameter_message(8, a=[1]),
    "words-priority-type": parameter_message(4, priority="high"),
    "words-reserved-parameter": parameter_message(9, triton_x=1),
    "words-grpc-parameter-type": grpc_parameter_message,
    "forwarded-header": told("asked.get('x-tenant')", **{"x-tenant": "a"}),
    "late-sender": post("corners", **asking(do="late")),
    "call-self": post("corners", [3], **asking(do="recurse")),
    "loose-output": post("corners", outputs=[{"name": "y"}], **asking(do="loose", size=3)),
    "loose-empty-output": post("corners", outputs=[{"name": "y"}], **asking(do="loose", size=0)),
    "loose-output-in-ensemble": post("around", **asking(do="loose", size=3)),
    "response-cache": cache_counts,
    "rate-limiter": post("limited"),
    "words-unknown-model": message("nope", 5),
    "words-unknown-version": message("echo", 5, model_version="2"),
    "words-unknown-input": message("echo", 5, name="nope"),
    "words-wrong-shape": message("reshaped", 8),
    "words-wrong-type": message("echo", 6, ONE.astype(np.int32)),
    "words-batch-too-large": message("echo", 7, ONE.repeat(9, 0)),
    "words-no-correlation-id": message("steps", 12),
    "words-no-start": message("steps", 12, sequence_id=77),
    "words-decoupled": message("repeat", 8),
    "shared-memory-status": http("/v2/systemsharedmemory/status"),
    "shared-memory-off": http(
        "/v2/systemsharedmemory/region/r/register", {"key": "/none", "offset": 0, "byte_size": 1}
    ),
}


def answers_of(start: Callable, repository: Path, starts: int) -> dict[str, object]:
    """Triton 2.51 sometimes crashes when a model makes two calls at once, and is then started again."""
    answers: dict[str, object] = {}
    for _ in range(starts):
        port = servers.free_port()
        metrics = "--allow-metrics=true", "--metrics-address=127.0.0.1", f"--metrics-port={port}"
        with start(repository, *FLAGS, *metrics) as server:
            router = Router(server.http, server.grpc)
            router.metrics = f"127.0.0.1:{port}"
            try:
                for name in (name for name in CASES if name not in answers):
                    answers[name] = CASES[name](router)
                return answers
            except requests.ConnectionError:
                print(f"{server.name} has crashed at {name}", file=sys.stderr)
    raise RuntimeError(f"{server.name} did not get through the cases")


def main() -> None:
    listed = set(re.findall(r"`([\w-]+)`", (ROOT / "docs/triton.md").read_text().partition("## Differential")[2]))
    with tempfile.TemporaryDirectory() as folder:
        repository = write_repository(Path(folder))
        ours, theirs = answers_of(servers.shoal, repository, 1), answers_of(servers.triton, repository, 20)
    answers = {name: (ours[name], theirs[name]) for name in CASES}
    different = {name for name, (shoal, triton) in answers.items() if shoal != triton}
    for name in sorted(different - listed):
        print(f"{name} differs and is not listed\n  Shoal:  {answers[name][0]}\n  Triton: {answers[name][1]}")
    for name in sorted(listed & CASES.keys() - different):
        print(f"{name} is listed, and no longer differs")
    print(f"{len(CASES)} cases, {len(CASES) - len(different)} alike, {len(different & listed)} listed differences")
    sys.exit(different != listed & CASES.keys())


if __name__ == "__main__":
    main()
