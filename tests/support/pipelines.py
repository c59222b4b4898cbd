"""Models that stream or call others, written so that they run in Triton too."""

from tests.support.models import XY

DECOUPLED = "model_transaction_policy { decoupled: true }\n"
REPEAT = """
    import json, threading
    from pathlib import Path
    import numpy as np
    import triton_python_backend_utils as pb

    class TritonPythonModel:
        '''Sends 0, 1, ... up to its input, from a thread.'''

        def execute(self, requests):
            for request in requests:
                count = int(pb.get_input_tensor_by_name(request, "x").as_numpy().flat[0])
                asked = json.loads(request.parameters())
                threading.Thread(target=self.repeat, args=(request.get_response_sender(), count, asked)).start()

        def repeat(self, sender, count, asked):
            final = pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL
            for number in range(count):
                if sender.is_cancelled():
                    if "progress" in asked:
                        Path(asked["progress"] + ".cancelled").touch()
                    break
                if number == asked.get("fail_at"):
                    return sender.send(pb.InferenceResponse(error=pb.TritonError("ran dry")), final)
                y = pb.Tensor("y", np.full((1, asked.get("width", 1)), number, np.float32))
                if number == asked.get("final_at"):
                    return sender.send(pb.InferenceResponse([y]), final)
                sender.send(pb.InferenceResponse([y]))
                if "progress" in asked:
                    with open(asked["progress"], "a") as progress:
                        progress.write(".")
            sender.send(flags=final)
"""
CALLER = """
    import asyncio, json
    import triton_python_backend_utils as pb

    class TritonPythonModel:
        '''Passes its input to the model that a parameter names, and adds up what comes back.'''

        async def execute(self, requests):
            return [await self.relay(request, json.loads(request.parameters())) for request in requests]

        async def relay(self, request, asked):
            call = pb.InferenceRequest(
                model_name=asked["target"], inputs=request.inputs(), requested_output_names=["y"],
                correlation_id=asked.get("sequence", 0), flags=asked.get("flags", 0),
            )
            if asked.get("how") == "stream":
                responses = [response for response in call.exec(decoupled=True) if response.output_tensors()]
            elif asked.get("how") == "twice":
                responses = await asyncio.gather(call.async_exec(), call.async_exec())
            else:
                responses = [call.exec()]
            if responses[0].has_error():
                return pb.InferenceResponse(error=responses[0].error())
            total = sum(pb.get_output_tensor_by_name(response, "y").as_numpy() for response in responses)
            return pb.InferenceResponse([pb.Tensor("y", total)])
"""


def ensemble(*steps, tensors=XY, extra=""):
    """Each step is written as "model input>output", between the ensemble's tensors."""
    written = "".join(
        f'step {{ model_name: "{model}" model_version: -1 '
        f'input_map {{ key: "x" value: "{source}" }} output_map {{ key: "y" value: "{target}" }} }}\n'
        for model, source, target in (step.replace(">", " ").split() for step in steps)
    )
    return f'platform: "ensemble"{tensors}ensemble_scheduling {{ {extra}\n{written}}}\n'
