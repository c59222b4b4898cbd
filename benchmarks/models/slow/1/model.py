import time

import shoal


class Slow(shoal.Model):
    def infer(self, inputs):
        time.sleep(0.02)
        return {"y": inputs["x"]}
