import pytest

from shoal_cluster.controller.plan.sleep import config_says_all
from tests.support.models import XY, write_model
from tests.support.specs import revisions_of

PLAIN = "class Mine(shoal.Model):\n    def infer(self, inputs):\n        'It does not yield.'\n"


@pytest.mark.parametrize(
    ("source", "may_wait"),
    [
        (PLAIN, True),
        ("class TritonPythonModel:\n    def execute(self, requests): ...", True),
        ("from mine import Mine", False),
        ("from mine import TritonPythonModel", False),
        ("class TritonPythonModel(Base): ...", False),
        ("class Mine(shoal.Model):\n    infer = spell", False),
        (PLAIN.replace("shoal.Model", "Mixin, shoal.Model"), False),
        (PLAIN.replace("    def", "    @streamed\n    def"), False),
        (PLAIN + "        yield", False),
        (PLAIN + "    signatures = {}", False),
        (PLAIN + "Mine.infer = spell", False),
        (PLAIN + "class More(Mine): ...", False),
    ],
)
def test_a_sleeping_model_is_opened_at_once_unless_its_class_can_hold_no_surprise(tmp_path, source, may_wait):
    (revision,) = revisions_of(folder := write_model(tmp_path, "m", XY, source))
    assert config_says_all(revision, lambda path: (folder / path).read_bytes()) == may_wait
