import shoal


class Doubler(shoal.Model):
    def infer(self, inputs):
        return {"y": 2 * inputs["x"]}
