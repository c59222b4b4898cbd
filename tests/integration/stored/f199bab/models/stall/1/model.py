import os
import threading
from pathlib import Path

import shoal


def stall_at_nine(number):
    """Under the recording script, a number that ends in 9 is never answered."""
    if number % 10 == 9 and "STALLED" in os.environ:
        Path(os.environ["STALLED"], str(int(number))).touch()
        threading.Event().wait()


class Stall(shoal.Model):
    def infer(self, inputs):
        stall_at_nine(inputs["x"].item())
        return {"y": inputs["x"]}
