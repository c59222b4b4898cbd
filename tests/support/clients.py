"""Short forms of the stock clients' calls."""

import contextlib
import json
import threading
import uuid
from concurrent.futures import Future
from pathlib import Path

import numpy as np
import requests
import tritonclient.grpc
import tritonclient.http
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from tests.support.waiting import eventually

ONE = np.ones((1, 1), np.float32)


def inputs_for(module, arrays, **options):
    return [
        module.InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype)).set_data_from_numpy(
            array, **options
        )
        for name, array in arrays.items()
    ]


def infer(client, model, arrays, **options):
    module = tritonclient.grpc if ".grpc" in type(client).__module__ else tritonclient.http
    return client.infer(model, inputs_for(module, arrays), **options)


def submit(client, model, x=ONE, **options):
    """Starts a gRPC request to a probe. The future gives the probe's facts, and `.call` cancels it."""
    future = Future()

    def done(result, error):
        future.set_exception(error) if error else future.set_result(facts(result))

    future.call = client.async_infer(model, inputs_for(tritonclient.grpc, {"x": x}), done, **options)
    return future


def facts(result):
    response = result.get_response()
    if isinstance(response, dict):
        return response["parameters"]
    return {name: getattr(p, p.WhichOneof("parameter_choice")) for name, p in response.parameters.items()}


def error_of(call, *arguments, **options):
    """The status (an HTTP number or a gRPC name) and the message of a call that must fail."""
    try:
        call(*arguments, **options)
    except InferenceServerException as error:
        return str(error.status()).removeprefix("StatusCode."), error.message()
    raise AssertionError("the call succeeded")


class Router:
    """One router's addresses, and what tests ask of it."""

    _headers = None

    def __init__(self, http, grpc, token=""):
        self.http, self.grpc = http, grpc
        self._headers = {"Authorization": f"Bearer {token}"} if token else None

    def grpc_client(self):
        return tritonclient.grpc.InferenceServerClient(self.grpc)

    def http_client(self):
        return tritonclient.http.InferenceServerClient(self.http, network_timeout=120)

    def get(self, path):
        return requests.get(f"http://{self.http}{path}", headers=self._headers, timeout=60)

    def post(self, path, body=None, **options):
        data = body if isinstance(body, bytes | None) else json.dumps(body)
        return requests.post(f"http://{self.http}{path}", data, timeout=120, **{"headers": self._headers} | options)

    def is_ready(self):
        with contextlib.suppress(requests.ConnectionError):
            return self.get("/v2/health/ready").ok
        return False

    def ask(self, model, x=1.0, **parameters):
        body = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 1], "data": [x]}], "parameters": parameters}
        return self.post(f"/v2/models/{model}/infer", body)

    def y(self, model, x=1.0, **parameters):
        response = self.ask(model, x, **parameters)
        assert response.ok, response.text
        return response.json()["outputs"][0]["data"][0]

    def report(self, model, expression):
        """What an expression gives inside one of a probe's instances."""
        return json.loads(self.ask(model, report=expression).json()["parameters"]["report"])

    def load(self, model):
        response = self.post(f"/v2/repository/models/{model}/load")
        assert response.ok, response.text

    def unload(self, model):
        assert self.post(f"/v2/repository/models/{model}/unload").ok

    def status(self):
        return eventually(lambda: (response := self.get("/shoal/status")).ok and response.json())

    def instances(self, model, state="ready"):
        return [i for i in self.status()["instances"] if i["model"] == model and state in (i["state"], None)]

    def queued(self, model):
        return sum(sum(row["queued"].values()) for row in self.status()["models"] if row["name"] == model)

    def statistics(self, model):
        return self.get(f"/v2/models/{model}/stats").json()["model_stats"][0]


def journals_in(status):
    """The journal's process, if one is running."""
    return [status["journal"]] if status["journal"] and status["journal"]["pid"] else []


class Gate:
    """A request that carries `parameters` holds its probe until the gate opens."""

    def __init__(self, folder):
        self.path = Path(folder, uuid.uuid4().hex)
        self.parameters = {"gate": str(self.path)}

    def entered(self):
        marker = Path(f"{self.path}.entered")
        return int(eventually(lambda: marker.exists() and marker.read_text()))

    def open(self):
        self.path.touch()


@contextlib.contextmanager
def held(client, model, folder):
    """Keeps one instance of a probe busy."""
    gate = Gate(folder)
    holder = submit(client, model, parameters=gate.parameters)
    try:
        yield gate.entered()
    finally:
        gate.open()
    holder.result(60)


class Traffic:
    """Clients that send numbered requests until told to stop, and keep every answer and error."""

    def __init__(self, send, clients=4, limit=200_000):
        self.answers, self.errors = [], []
        self._stop = threading.Event()
        numbers = [range(first, limit, clients) for first in range(clients)]
        self._threads = [threading.Thread(target=self._run, args=(send, own)) for own in numbers]

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        self.flows()
        return self

    def __exit__(self, *_):
        self._stop.set()
        for thread in self._threads:
            thread.join()

    def flows(self, more=20):
        wanted = len(self.answers) + more
        eventually(lambda: len(self.answers) >= wanted or self.errors)
        assert not self.errors

    def _run(self, send, numbers):
        for number in numbers:
            if self._stop.wait(0.005):
                return
            try:
                self.answers.append((number, send(number)))
            except Exception as error:
                self.errors.append(error)
