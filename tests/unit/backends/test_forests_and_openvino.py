import lightgbm
import numpy as np
import pytest
import treelite
import xgboost
from sklearn import datasets, ensemble

from shoal_cluster.backends.openvino.backend import openvino
from shoal_cluster.core.errors import ConfigError
from tests.support.models import onnx_model, option
from tests.support.specs import request_of, runner_of

X, CLASSES = datasets.load_iris(return_X_y=True)
X = X.astype(np.float32)
FIL = 'backend: "fil" max_batch_size: 256 '


def run(folder, config, name, x):
    (folder / "config.pbtxt").write_text(config)
    (response,) = runner_of(folder).run([request_of({name: x})]).results
    (output,) = response.outputs.values()
    return output.to_array()


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "m/1").mkdir(parents=True)
    return tmp_path / "m"


def train(kind, labels, folder):
    if kind == "lightgbm":
        model = lightgbm.LGBMClassifier(n_estimators=5, verbose=-1, n_jobs=1).fit(X, labels)
        model.booster_.save_model(folder / "model.txt")
    elif kind == "treelite_checkpoint":
        model = ensemble.GradientBoostingClassifier(n_estimators=5).fit(X, labels)
        treelite.sklearn.import_model(model).serialize(folder / "checkpoint.tl")
    else:
        model = xgboost.XGBClassifier(n_estimators=5, n_jobs=1).fit(X, labels)
        model.save_model(folder / kind.replace("_", "."))
    return model


@pytest.mark.parametrize("labels", [CLASSES, (CLASSES == 1).astype(int)], ids=["three", "two"])
@pytest.mark.parametrize("kind", ["xgboost_json", "xgboost_ubj", "lightgbm", "treelite_checkpoint"])
def test_a_forest_gives_what_its_library_gives(folder, kind, labels):
    model, config = train(kind, labels, folder / "1"), FIL + option("model_type", kind) + option("output_class", "true")
    assert run(folder, config, "input__0", X).ravel().tolist() == model.predict(X).tolist()
    probabilities = run(folder, config + option("predict_proba", "true"), "input__0", X)
    np.testing.assert_allclose(probabilities, model.predict_proba(X), atol=1e-5)


def test_a_file_that_is_no_forest_is_refused_by_name(folder):
    (folder / "1/xgboost.json").write_text("{")
    with pytest.raises(ConfigError, match=r"xgboost\.json cannot be read"):
        run(folder, FIL, "input__0", X)


@pytest.mark.parametrize(("rows", "config"), [("N", ""), ("1", 'backend: "openvino" max_batch_size: 8 ')])
def test_a_converted_model_runs_in_openvino_at_any_batch_size(folder, rows, config):
    graph = f"g (float[{rows}, 4] x) => (float[{rows}, 4] y) {{ y = Softmax(x) }}"
    (source := folder.parent / "source.onnx").write_bytes(onnx_model(graph))
    openvino.save_model(openvino.Core().read_model(source), folder / "1/model.xml", compress_to_fp16=False)
    tensors = 'input { name: "x" data_type: TYPE_FP32 dims: 4 } output { name: "y" data_type: TYPE_FP32 dims: 4 }'
    expected = np.exp(X[:3]) / np.exp(X[:3]).sum(1, keepdims=True)
    np.testing.assert_allclose(run(folder, config and config + tensors, "x", X[:3]), expected, rtol=1e-4)
