"""SavedModels that cannot share a batch, and what `shoal check` sees of them."""

import numpy as np
import pytest
import tensorflow as tf

from shoal.cli.main import main
from tests.support.models import XY, option
from tests.support.specs import request_of, runner_of


class Module(tf.Module):
    def __init__(self):
        self.total = tf.Variable(0.0)

    def double(self, x):
        return {"y": 2 * x}

    def detect(self, x):
        return {"y": tf.boolean_mask(x, x[:, 0] > 0)}

    def count(self, x):
        total = self.total.assign_add(tf.reduce_sum(tf.ones_like(x)))
        return {"y": tf.debugging.check_numerics(x * 0 + total, "x")}


def export(folder, method, config=""):
    module = Module()
    signature = tf.function(getattr(module, method), input_signature=[tf.TensorSpec([None, 1], name="x")])
    tf.saved_model.save(module, str(folder / "1/model.savedmodel"), signature)
    (folder / "config.pbtxt").write_text(config)
    return folder


@pytest.mark.parametrize(("method", "batches"), [("double", True), ("detect", False), ("count", False)])
def test_a_signature_is_batched_only_if_it_keeps_its_rows_and_writes_nothing(tmp_path, method, batches):
    assert bool(runner_of(export(tmp_path / "m", method)).spec.max_batch_size) is batches


def test_a_bad_neighbour_makes_no_request_write_a_variable_twice(tmp_path):
    backend = runner_of(export(tmp_path / "m", "count", "max_batch_size: 8")).backend
    first, _, last = backend.run([request_of({"x": np.float32([[x]])}) for x in (1, np.nan, 1)], None)
    assert [response.outputs["y"].to_array().item() for response in (first, last)] == [1, 3]


@pytest.mark.parametrize(
    ("config", "words"),
    [
        (XY, "ok "),
        (XY.replace('"x"', '"z"'), "input 'z' is not in the signature"),
        (option("TF_GRAPH_TAG", "train"), "correct TF_GRAPH_TAG"),
        (option("TF_SIGNATURE_DEF", "other"), "correct TF_SIGNATURE_DEF"),
        (None, "copy or export it again"),
    ],
    ids=["good", "tensor", "tag", "signature", "file"],
)
def test_check_reads_the_signatures(tmp_path, capsys, config, words):
    folder = export(tmp_path / "m", "double", config or "")
    if config is None:
        (folder / "1/model.savedmodel/saved_model.pb").write_text("a pointer of Git LFS")
    assert main(["check", str(folder)]) == (words != "ok ") and words in capsys.readouterr().out
