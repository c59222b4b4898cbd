import json
import re

from tests.support.models import XY, option, write_model
from tests.support.serving import Served

ASLEEP = XY + option("shoal.min_instances", 0) + option("shoal.max_instances", 1)
COUNTS = b"""
import shoal

def count(self, inputs):
    for factor in (1, 2, 3):
        yield {"y": inputs["x"] * factor}

class Counter(shoal.Model):
    infer = count
"""
CHANGES_ITSELF = """
    import shoal, counts

    class Changing(shoal.Model):
        def infer(self, inputs):
            return {}

    setattr(globals()["Changing"], "infer", counts.count)
"""


def test_a_sleeping_models_first_piece_is_never_taken_for_its_whole_answer(tmp_path):
    for name, source in (("imported", "from counts import Counter"), ("changing", CHANGES_ITSELF)):
        write_model(tmp_path, name, ASLEEP, source, files={"1/counts.py": COUNTS})

    def stream(model):
        text = server.post(f"/v2/models/{model}/generate_stream", {"x": 1}).text
        return [json.loads(event).get("y") for event in re.findall("data: (.*)", text)]

    with Served(tmp_path) as server:
        assert stream("imported") == [1, 2, 3]
        assert "turned out to stream" in server.ask("changing").text and stream("changing") == [1, 2, 3]
