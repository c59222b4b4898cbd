import numpy as np

import shoal


class Digits(shoal.Model):
    def infer(self, inputs):
        number = 10 * inputs["before"] + np.floor(inputs["x"])
        return {"y": number, "after": number}
