import shoal


class Counter(shoal.Model):
    def infer(self, inputs):
        return {"total": inputs["previous"] + inputs["delta"]}
