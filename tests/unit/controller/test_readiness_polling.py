import pytest

from shoal_cluster.instance.actor import needs_polling
from tests.support.models import XY, scaler, write_model
from tests.support.specs import runner_of

TRITON_MODEL = "class TritonPythonModel:\n    def execute(self, requests): ...\n"


@pytest.mark.parametrize(
    ("source", "polled"),
    [(scaler(1), False), (TRITON_MODEL, False), (TRITON_MODEL + "    def is_ready(self): return True\n", True)],
)
def test_only_a_model_with_a_readiness_hook_is_polled(tmp_path, source, polled):
    assert needs_polling(runner_of(write_model(tmp_path, "m", XY, source)).backend) is polled
