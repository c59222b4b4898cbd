"""Models that use the corners of Triton's Python API, written so that they run in Triton too."""

import json

CORNERS = """
    import asyncio, json, signal, sys, threading, time
    import numpy as np
    import triton_python_backend_utils as pb

    def answer(y):
        return pb.InferenceResponse([pb.Tensor("y", y)])

    class TritonPythonModel:
        def initialize(self, args):
            self.name, self.config = args["model_name"], json.loads(args["model_config"])
            self.signals = []
            signal.signal(signal.SIGUSR1, lambda *_: self.signals.append(1))
            self.has_loop = asyncio.get_event_loop() is not None
            self.family = pb.MetricFamily(name="corners_total", description="Calls", kind=pb.MetricFamily.COUNTER)
            self.calls = self.family.Metric(labels={"model": self.name})

        def execute(self, requests):
            (request,) = requests
            self.calls.increment(1)
            asked = json.loads(request.parameters())
            x = pb.get_input_tensor_by_name(request, "x").as_numpy()
            return getattr(self, asked.get("do", "echo"))(request, x, asked)

        def echo(self, request, x, asked):
            return [answer(x)]

        def tell(self, request, x, asked):
            text = json.dumps(eval(asked["what"]), sort_keys=True)
            return [pb.InferenceResponse([pb.Tensor("told", np.array([[text]], object))])]

        def loose(self, request, x, asked):
            return [answer(np.zeros((1, asked["size"]), np.int64))]

        def late(self, request, x, asked):
            final = pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL
            threading.Timer(0.2, request.get_response_sender().send, (answer(x + 1), final)).start()

        def recurse(self, request, x, asked):
            if x[0, 0] == 0:
                return [answer(x)]
            call = pb.InferenceRequest(
                model_name=self.name.encode(), inputs=[pb.Tensor("x", x - 1)], requested_output_names=["y"],
                parameters={"do": "recurse"},
            )
            if (response := call.exec()).has_error():
                return [pb.InferenceResponse(error=response.error())]
            return [answer(pb.get_output_tensor_by_name(response, "y").as_numpy() + 10)]

        def twice(self, request, x, asked):
            final = pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL
            request.get_response_sender().send(answer(x + 1), final)
            try:
                request.get_response_sender().send(answer(x + 2), final)
            except pb.TritonModelException:
                if not asked.get("catch"):
                    raise

        def attempt(self, code):
            def call(model, x=3, **options):
                given = {"inputs": [pb.Tensor("x", np.float32([[x]]))], "requested_output_names": ["y"]}
                return pb.InferenceRequest(model_name=model, **given | options)

            def family(name, description="first", kind="COUNTER"):
                return pb.MetricFamily(name=name, description=description, kind=getattr(pb.MetricFamily, kind))

            def values(responses):
                return [r.error().message() if r.has_error() else [t.as_numpy().item() for t in r.output_tensors()]
                        for r in responses]

            scope = {"self": self, "pb": pb, "call": call, "family": family, "values": values}
            try:
                exec(code, scope)
            except pb.TritonModelException as error:
                return str(error)
            return scope.get("result")

        def short(self, request, x, asked):
            return []
"""
TOLD = 'output { name: "told" data_type: TYPE_STRING dims: 1 }\n'


def attempt(server, code):
    """Returns the `result` of some statements inside the model `corners`, or the message of their exception."""
    return tell(server, "corners", f"self.attempt({code!r})")


def tell(server, model, what, **headers):
    """Returns what an expression gives inside a model, over HTTP."""
    x = {"name": "x", "datatype": "FP32", "shape": [1, 1], "data": [1]}
    body = {"inputs": [x], "outputs": [{"name": "told"}], "parameters": {"do": "tell", "what": what}}
    response = server.post(f"/v2/models/{model}/infer", body, headers=headers)
    assert response.ok, response.text
    return json.loads(response.json()["outputs"][0]["data"][0])
