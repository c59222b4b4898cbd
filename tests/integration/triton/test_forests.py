"""Trained forests through the server, against the libraries that trained them."""

import lightgbm
import numpy as np
import pytest
import treelite
import xgboost
from sklearn import datasets, ensemble

from shoal.cli.main import main
from tests.support.clients import error_of, infer
from tests.support.models import option
from tests.support.specs import request_of, runner_of

X, CLASSES = datasets.load_iris(return_X_y=True)
X, BINARY = X.astype(np.float32), (CLASSES == 1).astype(int)
KINDS = ["xgboost_json", "xgboost_ubj", "xgboost", "lightgbm", "treelite_checkpoint"]
CLASSIFY, PROBABILITIES = option("output_class", "true"), option("predict_proba", "true")


def train(kind, targets, folder):
    is_classifier = targets.dtype.kind == "i"
    folder.mkdir(parents=True, exist_ok=True)
    if kind == "lightgbm":
        made = lightgbm.LGBMClassifier if is_classifier else lightgbm.LGBMRegressor
        (model := made(n_estimators=5, verbose=-1, n_jobs=1).fit(X, targets)).booster_.save_model(folder / "model.txt")
    elif kind == "treelite_checkpoint":
        made = ensemble.RandomForestClassifier if is_classifier else ensemble.RandomForestRegressor
        model = made(5, max_depth=2, random_state=0).fit(X, targets)
        treelite.sklearn.import_model(model).serialize(folder / "checkpoint.tl")
    else:
        model = (xgboost.XGBClassifier if is_classifier else xgboost.XGBRegressor)(n_estimators=5, n_jobs=1).fit(
            X, targets
        )
        name = {"xgboost": "xgboost.model"}.get(kind, kind.replace("_", "."))
        (folder / name).write_bytes(model.get_booster().save_raw("json" if kind == "xgboost_json" else "ubj"))
    return model


def config(kind, more="", width=None, features=4):
    tensors = f"""input {{ name: "input__0" data_type: TYPE_FP32 dims: {features} }}
        output {{ name: "output__0" data_type: TYPE_FP32 dims: {width} }}"""
    return f'backend: "fil" max_batch_size: 256 {tensors if width else ""}' + option("model_type", kind) + more


@pytest.mark.parametrize("kind", KINDS)
def test_a_forest_gives_what_its_library_gives(server, kind):
    def check(name, targets, text, expect):
        model = train(kind, targets, (folder := server.repository / name) / "1")
        (folder / "config.pbtxt").write_text(text)
        assert main(["check", str(folder)]) == 0
        server.load(name)
        got = infer(server.grpc_client(), name, {"input__0": X}).as_numpy("output__0")
        server.unload(name)
        np.testing.assert_allclose(got, expect(model).reshape(len(X), -1), atol=1e-5, err_msg=name)

    check(f"{kind}_three", CLASSES, config(kind, CLASSIFY + PROBABILITIES), lambda m: m.predict_proba(X))
    check(f"{kind}_one", BINARY, config(kind, CLASSIFY + PROBABILITIES, 1), lambda m: m.predict_proba(X)[:, 1])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("targets", "more", "width", "expect"),
    [
        (CLASSES, CLASSIFY, 1, lambda m: m.predict(X)),
        (BINARY, CLASSIFY, None, lambda m: m.predict(X)),
        (BINARY, CLASSIFY + option("threshold", 0.2), 1, lambda m: m.predict_proba(X)[:, 1] > 0.2),
        (BINARY, CLASSIFY + PROBABILITIES, 2, lambda m: m.predict_proba(X)),
        (BINARY, CLASSIFY + PROBABILITIES, None, lambda m: m.predict_proba(X)),
        (X[:, 0], "", None, lambda m: m.predict(X)),
        (X[:, 0], PROBABILITIES, 1, lambda m: m.predict(X)),
        (X[:, 0], PROBABILITIES, None, lambda m: m.predict(X)),
    ],
    ids=["class", "binary", "threshold", "both", "both-unlisted", "value", "value-as-proba", "value-unlisted"],
)
def test_the_parameters_mean_what_triton_documents(tmp_path, kind, targets, more, width, expect):
    model = train(kind, targets, tmp_path / "1")
    (tmp_path / "config.pbtxt").write_text(config(kind, more, width))
    (response,) = runner_of(tmp_path).run([request_of({"input__0": X})]).results
    np.testing.assert_allclose(response.outputs["output__0"].to_array(), expect(model).reshape(len(X), -1), atol=1e-5)


def test_a_row_of_the_wrong_length_is_refused_and_a_missing_value_is_not(server):
    model = train("xgboost_json", X[:, 0], (folder := server.repository / "free") / "1")
    (folder / "config.pbtxt").write_text(config("xgboost_json", width=1, features=-1))
    server.load("free")
    client, holed = server.grpc_client(), np.where(np.eye(4), np.nan, X[:4]).astype(np.float32)
    for row in (X[:1, :3], np.hstack([X[:1], X[:1]])):
        assert error_of(infer, client, "free", {"input__0": row.copy()})[0] == "INVALID_ARGUMENT"
    got = infer(client, "free", {"input__0": holed}).as_numpy("output__0")
    server.unload("free")
    np.testing.assert_allclose(got.ravel(), model.predict(holed), atol=1e-5)


@pytest.mark.parametrize(
    ("targets", "text", "words"),
    [
        (np.c_[BINARY, CLASSES == 0], config("xgboost_json", CLASSIFY), "has 2 targets"),
        (CLASSES, config("xgboost_json", PROBABILITIES, 1), "gives 3 for each row"),
        (CLASSES, config("xgboost_json", CLASSIFY, 1, features=5), "rows of 4 features"),
        (CLASSES, config("lightgbm", 'default_model_filename: "xgboost.json"'), "cannot be read as lightgbm"),
    ],
    ids=["targets", "width", "features", "type"],
)
def test_check_refuses_what_would_not_load(tmp_path, capsys, targets, text, words):
    train("xgboost_json", targets, tmp_path / "1")
    (tmp_path / "config.pbtxt").write_text(text)
    assert main(["check", str(tmp_path)]) == 1 and words in capsys.readouterr().out


def test_a_forest_that_takes_zero_for_missing_is_refused(tmp_path, capsys):
    (tmp_path / "1").mkdir()
    model = lightgbm.LGBMRegressor(n_estimators=2, verbose=-1, zero_as_missing=True).fit(X, X[:, 0])
    model.booster_.save_model(tmp_path / "1/model.txt")
    (tmp_path / "config.pbtxt").write_text(config("lightgbm"))
    assert main(["check", str(tmp_path)]) == 1 and "zero_as_missing" in capsys.readouterr().out
