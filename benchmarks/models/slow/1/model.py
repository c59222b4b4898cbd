import time

import shoal


class Slow(shoal.Model):
    """Echoes its input after 20 ms, whatever the size of the batch."""

    def infer(self, inputs):
        time.sleep(0.02)
        return {"y": inputs["x"]}
