"""Models that stream."""

TEXT = """
max_batch_size: 2
input { name: "text_input" data_type: TYPE_STRING dims: 1 }
output { name: "text_output" data_type: TYPE_STRING dims: 1 }
dynamic_batching { priority_levels: 2 default_priority_level: 2 }
"""
SEED = 'input { name: "seed" data_type: TYPE_INT64 dims: 1 optional: true }\n'
WORDS = """
    import os, random, time
    from pathlib import Path
    import shoal

    class Words(shoal.Model):
        '''Repeats its prompt word by word. Some words are commands.'''

        def load(self, context):
            self.turns = 0

        def infer(self, inputs):
            draw = random.Random(int(inputs["seed"][0, 0]) if "seed" in inputs else None)
            self.turns += 1
            words = inputs["text_input"][0, 0].decode().split()
            try:
                for word in words:
                    if word == "boom":
                        raise ValueError("boom")
                    if word == "crash":
                        os.abort()
                    if word == "no":
                        raise shoal.InvalidRequest("not that word")
                    while word.startswith("wait:") and not os.path.exists(word[5:]):
                        time.sleep(0.01)
                    while word == "forever":
                        yield {"text_output": [["."]]}
                    said = {"pid": os.getpid(), "draw": draw.randrange(10**9), "turn": self.turns}.get(word, word)
                    if ":" not in word:
                        yield {"text_output": [[f"{said} "]]}
            finally:
                if words[-1].startswith("touch:"):
                    Path(words[-1][6:]).touch()
"""
ASYNC_WORDS = WORDS.replace("def infer", "async def infer").replace("time.sleep", "await __import__('asyncio').sleep")
STEPPED = """
    import os, time
    import shoal

    class Stepped(shoal.IterativeModel):
        '''Sends, at each step, the prompts of the whole batch.'''

        def join(self, stream):
            stream.state = stream.inputs["text_input"][0, 0].decode()

        def step(self, streams):
            time.sleep(0.01)
            for stream in streams:
                stream.send({"text_output": [["".join(sorted(s.state for s in streams))]]})
"""
ITERATIVE = """
    import numpy as np
    import triton_python_backend_utils as pb

    class TritonPythonModel:
        '''Counts down from its input, by one for each call of execute.'''

        def initialize(self, args):
            self.left = {}

        def execute(self, requests):
            for request in requests:
                given = {tensor.name(): tensor.as_numpy().item() for tensor in request.inputs()}
                left = self.left[given["id"]] = given["x"] if given["start"] else self.left[given["id"]] - 1
                response = pb.InferenceResponse([pb.Tensor("y", np.float32([[left]]))])
                request.get_response_sender().send(response, 0 if left else pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
                if left:
                    request.set_release_flags(pb.TRITONSERVER_REQUEST_RELEASE_RESCHEDULE)
"""
ITERATIVE_CONFIG = """
model_transaction_policy { decoupled: true }
sequence_batching {
    iterative_sequence: true
    control_input { name: "start" control { kind: CONTROL_SEQUENCE_START int32_false_true: [0, 1] } }
    control_input { name: "id" control { kind: CONTROL_SEQUENCE_CORRID data_type: TYPE_UINT64 } }
    oldest { max_candidate_sequences: 8 }
}
"""
