import random

import shoal


class Jitter(shoal.Model):
    """Adds a random fraction, so that a second run differs from the first."""

    def infer(self, inputs):
        if inputs["x"].min() < 0:
            raise ValueError(f"negative, on draw {random.random()}")
        return {"y": inputs["x"] + random.uniform(0.01, 0.99)}
