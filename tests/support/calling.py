"""Models that call sequences, or that fail beside other clients' steps."""

RELAY = """
    import json, os, threading, time
    from pathlib import Path
    import triton_python_backend_utils as pb

    class TritonPythonModel:
        '''Passes each request on to the first model of its `route`. Only the last call has a correlation ID.'''

        def execute(self, requests):
            responses = [self.from_a_thread(request) for request in requests]
            for request in requests:
                if json.loads(request.parameters()).get("raises") == self.name:
                    raise RuntimeError("as told")
            return responses

        def initialize(self, args):
            self.name = args["model_name"]

        def from_a_thread(self, request):
            if "thread" not in json.loads(request.parameters()):
                return self.relay(request)
            responses = []
            (thread := threading.Thread(target=lambda: responses.append(self.relay(request)))).start()
            thread.join()
            return responses[0]

        def relay(self, request):
            asked = json.loads(request.parameters())
            target, _, rest = asked["route"].partition(" ")
            time.sleep(asked.get("delay_s", 0))
            if asked.get("refuses") == self.name:
                return pb.InferenceResponse(error=pb.TritonError("refused as told"))
            asked = {"sequence": request.correlation_id(), "flags": request.flags()} | asked | {"route": rest}
            response = pb.InferenceRequest(
                model_name=target, inputs=request.inputs()[:1], requested_output_names=["y"], parameters=asked,
                correlation_id=0 if rest else asked["sequence"], flags=0 if rest else asked["flags"],
            ).exec()
            if (fate := Path(asked.get("fate", "/nowhere"))).exists() and not response.has_error():
                victim = int(fate.read_text() or os.getpid())
                fate.unlink()
                os.kill(victim, 9)
            if response.has_error():
                return pb.InferenceResponse(error=pb.TritonError(response.error().message()))
            return pb.InferenceResponse(response.output_tensors())
"""
DRIVER = """
    import json, os, time
    from pathlib import Path
    import numpy as np
    import triton_python_backend_utils as pb

    class TritonPythonModel:
        '''Drives a whole sequence of `sums` for one request, and dies before its last step if a file says so.'''

        def execute(self, requests):
            (request,) = requests
            asked = json.loads(request.parameters())
            for step in range(asked["steps"]):
                is_last = step == asked["steps"] - 1
                if is_last and Path(asked["fate"]).exists():
                    Path(asked["fate"]).unlink()
                    os._exit(1)
                response = pb.InferenceRequest(
                    model_name="sums", inputs=request.inputs(), requested_output_names=["y"],
                    correlation_id=asked["sequence"], flags=(step == 0) | is_last << 1,
                ).exec()
                if response.has_error():
                    raise pb.TritonModelException(response.error().message())
                time.sleep(asked["pause_s"])
            return [response]
"""
SUMS = """
    import json, os, time
    from pathlib import Path
    import triton_python_backend_utils as pb

    class TritonPythonModel:
        '''Keeps its sums to itself. It raises on a negative input, after it has added those before it.'''

        def initialize(self, args):
            self.sums = {}

        def execute(self, requests):
            return [self.add(request, len(requests)) for request in requests]

        def add(self, request, rows):
            asked, x = json.loads(request.parameters()), request.inputs()[0].as_numpy()
            if gate := asked.get("gate"):
                Path(f"{gate}.entered").write_text(str(os.getpid()))
                while not Path(gate).exists():
                    time.sleep(0.002)
            if Path(asked.get("deadly", "/nowhere")).exists():
                os._exit(1)
            if x.item() < 0:
                raise ValueError(f"negative in a batch of {rows}")
            before = 0 if request.flags() & 1 else self.sums[request.correlation_id()]
            y = self.sums[request.correlation_id()] = before + x
            return pb.InferenceResponse([pb.Tensor("y", y)])
"""
PICKY = """
    import shoal

    class Picky(shoal.Model):
        def infer(self, inputs):
            if (inputs["x"] == 10).any():
                raise ValueError("anything but 10")
            return {"y": inputs["x"]}
"""
