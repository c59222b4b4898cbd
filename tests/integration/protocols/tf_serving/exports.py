"""SavedModels of both generations, and the same functions for TensorFlow itself to compute."""

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel
from tensorflow_serving.apis import prediction_log_pb2

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
TYPES = ["float16", "bfloat16", "float32", "float64", "complex64", "complex128", "bool", "string", *INTEGERS]
ROWS = tf.TensorSpec([None, 4])
EXAMPLES = tf.TensorSpec([None], tf.string)
WEIGHTS = np.linspace(-1, 1, 8, dtype=np.float32).reshape(4, 2)


class Zoo(tf.Module):
    """A module with one function for each kind of signature that the tests need."""

    def __init__(self, vocabulary):
        self.weights, self.calls = tf.Variable(WEIGHTS), tf.Variable(0)
        words = tf.lookup.TextFileInitializer(str(vocabulary), tf.string, -2, tf.int64, -1)
        self.table = tf.lookup.StaticHashTable(words, -1)

    @tf.function(input_signature=[ROWS])
    def serving_default(self, x):
        return {"y": tf.tanh(x @ self.weights), "same": x}

    @tf.function(input_signature=[ROWS, tf.TensorSpec([])])
    def scale(self, x, by=3.0):
        return {"y": x * by}

    @tf.function(input_signature=[ROWS])
    def total(self, x):
        """Declares a variable first dimension that is not the batch dimension."""
        return {"y": tf.unique(tf.reshape(x, [-1]))[0]}

    @tf.function(input_signature=[])
    def count(self):
        return {"calls": self.calls.assign_add(1)}

    @tf.function(input_signature=[EXAMPLES])
    def look_up(self, words):
        return {"ids": self.table.lookup(words), "words_bytes": words, "words": words}

    @tf.function(input_signature=[EXAMPLES])
    def classify(self, inputs):
        x = _feature(inputs)
        labels = tf.tile([["low", "high"]], [tf.shape(x)[0], 1])
        return {"classes": labels, "scores": tf.nn.softmax(tf.concat([-x, x], 1))}

    @tf.function(input_signature=[EXAMPLES])
    def regress(self, inputs):
        return {"outputs": _feature(inputs)[:, 0] * 0.1 + 7}

    def export(self, folder):
        names = ("serving_default", "scale", "total", "count", "look_up", "classify", "regress")
        echoes = {
            name: tf.function(lambda x: {"y": tf.identity(x)}, input_signature=[tf.TensorSpec(None, name)])
            for name in TYPES
        }
        tf.saved_model.save(self, str(folder), {name: getattr(self, name) for name in names} | echoes)
        saved = SavedModel.FromString((folder / "saved_model.pb").read_bytes())
        saved.meta_graphs[0].signature_def["scale"].defaults["by"].CopyFrom(tf.make_tensor_proto(3.0))
        (folder / "saved_model.pb").write_bytes(saved.SerializeToString())


def export_tf1(folder, slope):
    """Exports y = slope * x + 2, with an input that two signatures share."""
    v1 = tf.compat.v1
    with tf.Graph().as_default(), v1.Session() as session:
        serialized = v1.placeholder(tf.string, name="examples")
        x = v1.placeholder_with_default(_feature(serialized), [None, 1], name="x")
        y = v1.Variable(float(slope)) * x + 2
        session.run(v1.global_variables_initializer())
        signatures = {
            "serving_default": v1.saved_model.predict_signature_def({"x": x}, {"y": y}),
            "regress": v1.saved_model.regression_signature_def(serialized, y),
            "classify": v1.saved_model.classification_signature_def(serialized, None, -y),
        }
        builder = v1.saved_model.Builder(str(folder))
        builder.add_meta_graph_and_variables(session, ["serve"], signatures)
        builder.save()


def write_warmup(folder, **logs):
    (folder / "assets.extra").mkdir(exist_ok=True)
    with tf.io.TFRecordWriter(str(folder / "assets.extra/tf_serving_warmup_requests")) as writer:
        for kind, request in logs.items():
            writer.write(prediction_log_pb2.PredictionLog(**{kind: {"request": request}}).SerializeToString())


def _feature(serialized):
    return tf.io.parse_example(serialized, {"x": tf.io.FixedLenFeature([1], tf.float32)})["x"]
