"""A Triton Python model that does what its requests' parameters say, and tells how it ran them."""

import itertools
import json
import os
import time
from pathlib import Path

import numpy as np
import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def initialize(self, args):
        self.args = args
        self.turns = itertools.count()
        self.delay_s = 0
        self.broken = False

    def execute(self, requests):
        time.sleep(self.delay_s)
        return [self.answer(request, len(requests)) for request in requests]

    def answer(self, request, batch):
        asked = json.loads(request.parameters())
        if gate := asked.get("gate"):
            Path(f"{gate}.entered").write_text(str(os.getpid()))
            while not Path(gate).exists():
                time.sleep(0.002)
        if asked.get("pid") == os.getpid():
            self.delay_s, self.broken = asked.get("become_slow", 0), asked.get("become_broken", False)
        if asked.get("raise") or self.broken:
            raise ValueError("boom")
        if asked.get("exit"):
            os._exit(1)
        if asked.get("hang"):
            sum(itertools.count())  # Never lets go of the interpreter's lock.
        if asked.get("refuse"):
            return pb_utils.InferenceResponse(error=pb_utils.TritonError("no", pb_utils.TritonError.INVALID_ARG))
        time.sleep(asked.get("sleep", 0))
        y = pb_utils.get_input_tensor_by_name(request, "x").as_numpy()
        if asked.get("wrong_type"):
            y = y.astype(np.int64)
        facts = {"pid": os.getpid(), "batch": batch, "turn": next(self.turns), "asked": json.dumps(asked)}
        facts["timeout"] = request.timeout()
        if expression := asked.get("report"):
            facts["report"] = json.dumps(eval(expression))
        return pb_utils.InferenceResponse([pb_utils.Tensor("y", y)], parameters=facts)
