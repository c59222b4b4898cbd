import json

import numpy as np

import shoal


class Digits(shoal.Model):
    def load(self, context):
        self.numbers = {}

    def infer(self, inputs):
        ids = inputs["id"][:, 0].tolist()
        for sequence_id, x in zip(ids, inputs["x"][:, 0].tolist(), strict=True):
            self.numbers[sequence_id] = 10 * self.numbers.get(sequence_id, 0) + x
        return {"y": np.float32([[self.numbers[sequence_id]] for sequence_id in ids])}

    def snapshot(self, sequence_id):
        return json.dumps([sequence_id, self.numbers[sequence_id]]).encode()

    def restore(self, sequence_id, snapshot):
        # The saved ID is used, so a session must come back under the one that it had.
        saved_id, number = json.loads(snapshot)
        self.numbers[saved_id] = number
