import shutil

import numpy as np
import pytest
from google.protobuf import text_format
from tensorflow_serving.apis import get_model_status_pb2, model_management_pb2, regression_pb2

from shoal_cluster.core.errors import ConfigError
from tests.integration.protocols.tf_serving.calls import (
    arrays,
    examples,
    floats,
    multi_request,
    named,
    predict_request,
    refusal,
)
from tests.integration.protocols.tf_serving.exports import export_tf1, write_warmup
from tests.support.models import ROOT, XY, scaler, write_model
from tests.support.serving import Served
from tests.support.specs import runner_of
from tests.support.waiting import eventually

CORPUS = ROOT.parent / "shared/corpus/saved_models"
STATES = get_model_status_pb2.ModelVersionStatus.State


def entry(name, path, more=""):
    return f'config {{ name: "{name}" base_path: "{path}" model_platform: "tensorflow" {more} }}'


@pytest.fixture
def reload(models, listed):
    def send(text):
        request = model_management_pb2.ReloadConfigRequest()
        text_format.Parse(text, request.config)
        return models.HandleReloadConfigRequest(request, timeout=100)

    yield lambda *entries: send(f"model_config_list {{ {' '.join(entries)} }}")
    send((listed / "models.config").read_text("utf-8-sig"))


def states(models, name):
    response = models.GetModelStatus(get_model_status_pb2.GetModelStatusRequest(model_spec=named(name)))
    return [(s.version, STATES.Name(s.state), s.status.error_code != 0) for s in response.model_version_status]


def y(stub, model, version=None):
    return arrays(stub.Predict(predict_request(model, version=version, x=floats([[1]]))))["y"].item()


def test_a_reload_replaces_the_list_and_moves_labels(stub, models, reload, listed):
    assert states(models, "scale") == [(2, "AVAILABLE", False), (1, "AVAILABLE", False)]
    assert reload(entry("scale", listed / "scale", 'version_labels { key: "stable" value: 2 }')).status.error_code == 0
    assert y(stub, "scale", "stable") == 2
    assert states(models, "scale") == [(2, "AVAILABLE", False), (1, "END", False)]
    assert refusal(y, stub, "scale", 1) == refusal(states, models, "nope") == "NOT_FOUND"
    reload()
    assert refusal(y, stub, "scale") == "NOT_FOUND"
    assert y(stub, "old") == 2.5


def test_a_bad_reload_changes_nothing(server, stub, reload, listed, tmp_path):
    (tmp_path / "empty").mkdir()
    moved = entry("scale", listed / "scale", 'version_labels { key: "stable" value: 2 }')
    for other, code in [
        (moved, "INVALID_ARGUMENT"),
        (entry("m", "relative/path"), "INVALID_ARGUMENT"),
        (entry("../m", listed / "scale"), "INVALID_ARGUMENT"),
        (entry("m", tmp_path / "absent"), "INVALID_ARGUMENT"),
        (entry("m", tmp_path / "empty"), "INVALID_ARGUMENT"),
        (entry("m", listed / "scale").replace('model_platform: "tensorflow"', ""), "INVALID_ARGUMENT"),
        (entry("m", listed / "scale", 'version_labels { key: "a" value: 1 }'), "FAILED_PRECONDITION"),
        (entry("m", write_model(tmp_path, "broken", XY, "raise ValueError")), "UNKNOWN"),
    ]:
        assert refusal(reload, moved, other) == code, other
        assert y(stub, "scale", "stable") == 1
    assert server.get("/v2/health/ready").ok


def test_a_new_version_is_picked_up_and_a_broken_one_is_reported(stub, models, reload, tmp_path):
    reload(*(entry(name, write_model(tmp_path, name, XY, scaler(1))) for name in ("growing", "unmounted")))
    shutil.rmtree(tmp_path / "unmounted")
    write_model(tmp_path, "growing", None, scaler(2), 2)
    eventually(lambda: y(stub, "growing") == 2)
    write_model(tmp_path, "growing", None, "raise ValueError", 3)
    eventually(lambda: states(models, "growing") == [(3, "END", True), (2, "AVAILABLE", False), (1, "END", False)])


@pytest.mark.skipif(not CORPUS.exists(), reason="TensorFlow Serving's own test models are not here")
def test_upstreams_own_models(server, stub, reload):
    reload(
        entry("two", CORPUS / "saved_model_half_plus_two_cpu"), entry("three", CORPUS / "saved_model_half_plus_three")
    )
    for model, expected in (("two", [2.5, 3, 4.5]), ("three", [3.5, 4, 5.5])):
        assert server.post(f"/v1/models/{model}/versions/123:predict", {"instances": [1, 2, 5]}).json() == {
            "predictions": expected
        }
    tasks = [(name.partition("_")[0], named("two", name)) for name in ("regress_x_to_y2", "classify_x_to_y")]
    regressed, classified = stub.MultiInference(multi_request(examples(1, 2, 5), *tasks)).results
    assert [row.value for row in regressed.regression_result.regressions] == [3.5, 4, 5.5]
    assert [row.classes[0].score for row in classified.classification_result.classifications] == [2.5, 3, 4.5]
    # This signature declares a float where its graph takes strings.
    misdeclared = regression_pb2.RegressionRequest(
        model_spec=named("three", "tensorflow/serving/regress"), input=examples(1)
    )
    assert stub.Regress(misdeclared).result.regressions[0].value == 3.5
    assert (
        refusal(stub.MultiInference, multi_request(examples(1), ("regress", named("two", "regress_x2_to_y3"))))
        == "INVALID_ARGUMENT"
    )
    assert server.y("two", 1) == 2.5


@pytest.mark.long
def test_one_model_by_name_and_base_path(tmp_path):
    folder = write_model(tmp_path, "folder", XY, scaler(3))
    with Served(None, "--model_name=m", "--model_base_path=folder", cwd=tmp_path) as server:
        assert server.post("/v1/models/m:predict", {"instances": [[2]]}).json() == {"predictions": [[6]]}
        write_model(folder.parent, "folder", None, scaler(4), 2)
        eventually(lambda: server.y("m") == 4)


def test_a_saved_model_is_batched_only_when_asked_and_a_bad_warmup_fails_its_load(tmp_path):
    export_tf1(tmp_path / "m/0001", 1)
    (tmp_path / "m/0002/variables").mkdir(parents=True)  # This looks like an export that is still under way.
    assert [runner_of(tmp_path / "m", enable_batching=on).spec.max_batch_size for on in (False, True)] == [0, 1000]
    write_warmup(tmp_path / "m/0001", predict_log=predict_request("m", x=np.ones((1, 1), np.int32)))
    with pytest.raises(ConfigError, match=r"tf_serving_warmup_requests failed.*takes float32"):
        runner_of(tmp_path / "m")
