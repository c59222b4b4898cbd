import os
import subprocess
import sys

import pytest

from shoal.cli.main import main
from shoal_cluster.backends.base import ModelContext
from shoal_cluster.backends.loading import load_backend
from shoal_cluster.config import backends
from shoal_cluster.core.errors import ConfigError
from shoal_cluster.core.settings import Settings
from shoal_cluster.repository.model_list import checked_models
from shoal_protos.serving_pb2 import ServerConfig
from tests.support.models import XY, option, scaler, write_model
from tests.support.specs import revisions_of, runner_of
from tests.unit.backends.packages import FEATURES, install, install_example, save_classifier
from tests.unit.backends.test_backends import X, outputs

NEGATE = """
import shoal

class Negate(shoal.BackendModel):
    def __init__(self, path, context):
        self.path = path

    def infer(self, inputs):
        return {"y": -inputs["x"]}

class Watched(Negate):
    def is_ready(self):
        return self.path.exists()

    def unload(self):
        self.path.write_text("unloaded")
"""


def forget_entry_points():
    backends._entry_points.cache_clear()
    backends._load_entry_point.cache_clear()


@pytest.fixture
def site(tmp_path_factory, monkeypatch):
    """Returns a folder on the import path in which the example backend is installed."""
    folder = tmp_path_factory.mktemp("site")
    install_example(folder)
    monkeypatch.syspath_prepend(folder)
    forget_entry_points()
    yield folder
    forget_entry_points()
    for module in folder.glob("*.py"):
        sys.modules.pop(module.stem, None)


def registering(**changes):
    fields = {"name": "negate", "implementation": "negate:Negate", "files": {"model.neg": ""}} | changes
    return f"{NEGATE}\nREGISTRATION = shoal.BackendRegistration(**{fields})"


def install_negate(site, source, name="negate"):
    install(site, "shoal-negate", {name: "negate:REGISTRATION"}, {"negate.py": source})


def write_files(repository, config, *filenames):
    folder = write_model(repository, "m", config, files={f"1/{filename}": b"" for filename in filenames})
    if "model.py" not in filenames:
        (folder / "1/model.py").unlink()
    return folder


@pytest.mark.parametrize("config", [None, 'backend: "sklearn"', 'platform: "sklearn_joblib"'])
def test_the_example_is_found_by_file_backend_or_platform_and_is_batched(site, tmp_path, config):
    runner = runner_of(save_classifier(tmp_path, "iris", config))
    config = runner.spec.config
    assert (config.backend, config.platform, config.max_batch_size) == ("sklearn", "sklearn_joblib", 4)
    assert outputs(runner, {"features": FEATURES[:1]}, {"features": FEATURES[1:]}) == [
        {"prediction": [[b"setosa"]]},
        {"prediction": [[b"versicolor"], [b"virginica"]]},
    ]


def test_a_backend_gets_its_parameters_and_others_draw_a_warning(site, tmp_path):
    folder = save_classifier(tmp_path, "iris", option("method", "predict_proba") + option("n_jobs", 2))
    (warning,) = revisions_of(folder)[0].warnings
    assert "parameter 'n_jobs' has no effect" in warning
    assert outputs(runner_of(folder), {"features": FEATURES[:1]}) == [{"prediction": [[1, 0, 0]]}]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (XY, "input 'x' is not in the model file"),
        ('max_batch_size: 2 input { name: "features" dims: 3 }', r"shape \[-1,4\] in the model file but \[-1,3\]"),
        (option("method", "guess"), "has no 'guess'"),
        ('backend: "sklearn" platform: "onnxruntime_onnx"', "does not belong"),
        ('backend: "sklearn" default_model_filename: "other"', "not in the model's folder"),
        ('backend: "xgboost"', "'xgboost' is not supported.*installed: .*pytorch, sklearn, tens"),
    ],
)
def test_a_wrong_config_is_refused(site, tmp_path, config, message):
    with pytest.raises(ConfigError, match=message):
        runner_of(save_classifier(tmp_path, "iris", config))


def test_a_backend_that_describes_no_tensors_needs_a_config(site, tmp_path):
    install_negate(site, registering())
    with pytest.raises(ConfigError, match="lists no output"):
        runner_of(write_files(tmp_path, None, "model.neg"))
    runner = runner_of(write_files(tmp_path, XY, "model.neg"))
    assert outputs(runner, {"x": X}) == [{"y": [[-1, -2]]}]
    assert not runner.backend.has_readiness_check


def test_the_readiness_and_unload_hooks_are_called(site, tmp_path):
    install_negate(site, registering(implementation="negate:Watched"))
    backend, path = runner_of(write_files(tmp_path, XY, "model.neg")).backend, tmp_path / "m/1/model.neg"
    assert backend.has_readiness_check and backend.is_healthy()
    path.unlink()
    assert not backend.is_healthy()
    backend.close()
    assert path.read_text() == "unloaded"


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("import no_such_module", "raised ModuleNotFoundError"),
        ("raise SystemExit(1)", "raised SystemExit"),
        ("", "raised AttributeError"),
        ("REGISTRATION = 1", "is not a shoal.BackendRegistration"),
        (registering(name="other"), "registers the name 'other'"),
        (registering(files=["model.neg"]), "map each file name to a platform"),
        (registering(parameters="method"), "give a list of keys"),
        (registering(implementation="negate"), "module:Class"),
        (registering(files={"model.neg": "ensemble"}), "claims the built-in platform 'ensemble'"),
        (registering(files={"model.neg": "onnxruntime_onnx"}), "claims the built-in platform"),
    ],
    ids=lambda text: text[-30:],
)
def test_a_broken_entry_point_fails_only_its_own_models(site, tmp_path, source, reason):
    install_negate(site, source)
    for config in (None, 'backend: "negate"', 'platform: "negate_file"'):
        with pytest.raises(ConfigError, match=f"backend 'negate' of 'shoal-negate' is broken: .*{reason}"):
            revisions_of(write_files(tmp_path, config, "model.neg"))
    assert outputs(runner_of(write_model(tmp_path, "python", XY, scaler(2))), {"x": X}) == [{"y": [[2, 4]]}]
    assert runner_of(save_classifier(tmp_path, "iris")).spec.config.backend == "sklearn"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"package": "no_such_package"}, "needs no_such_package; install it"),
        ({"implementation": "negate:Missing"}, "cannot import negate:Missing"),
        ({"implementation": "negate:REGISTRATION"}, "is not a subclass of shoal.BackendModel"),
    ],
)
def test_an_unusable_implementation_fails_the_load_and_check_warns(site, tmp_path, capsys, changes, message):
    install_negate(site, registering(**changes))
    with pytest.raises(ConfigError, match=message):
        runner_of(write_files(tmp_path, XY, "model.neg"))
    assert main(["check", str(tmp_path)]) == 0
    assert message in capsys.readouterr().out


def test_a_name_that_two_packages_register_is_served_by_neither(site, tmp_path):
    install_negate(site, registering(name="sklearn"), "sklearn")
    with pytest.raises(ConfigError, match="registered by 'shoal-negate' and 'shoal-sklearn'; uninstall"):
        revisions_of(write_files(tmp_path, 'backend: "sklearn"', "model.joblib"))


def test_a_built_in_backend_cannot_be_replaced(site, tmp_path):
    install_negate(site, registering(name="python"), "python")
    folder = write_model(tmp_path, "m", XY, scaler(2))
    assert outputs(runner_of(folder), {"x": X}) == [{"y": [[2, 4]]}]
    assert "backend 'python' of 'shoal-negate' is ignored" in revisions_of(folder)[0].warnings[0]
    assert not {"negate", "shoal_sklearn"} & sys.modules.keys()


def test_malformed_metadata_hides_no_other_package(site, caplog):
    (install(site, "malformed", {}) / "entry_points.txt").write_text("[shoal.backends]\nno equals sign")
    assert backends.find_backend("sklearn").package == "sklearn"
    assert "unreadable entry points" in caplog.text


def test_a_third_party_may_supply_a_triton_backend_but_built_in_files_keep_their_meaning(site, tmp_path):
    files = {"model.onnx": "", "model.engine": "tensorrt_plan"}
    install_negate(site, registering(name="tensorrt", files=files), "tensorrt")
    implied = revisions_of(write_files(tmp_path / "implied", None, "model.onnx", "model.engine", "model.joblib"))
    assert implied[0].parsed_config().backend == "onnxruntime"
    runner = runner_of(write_files(tmp_path, f'backend: "tensorrt" {XY}', "model.engine"))
    assert outputs(runner, {"x": X}) == [{"y": [[-1, -2]]}]


def test_a_node_that_lacks_the_backend_says_so(site, tmp_path):
    (revision,) = revisions_of(write_files(tmp_path, None, "model.joblib"))
    sys.path.remove(str(site))
    forget_entry_points()
    with pytest.raises(ConfigError, match="'sklearn' is not installed on this node"):
        load_backend(revision, ModelContext(), Settings())


def test_check_knows_the_backend_and_reports_a_broken_one_without_opening_the_model(site, tmp_path, capsys):
    install_negate(site, "1 / 0")
    assert main(["check", str(write_files(tmp_path, None, "model.joblib"))]) == 0
    warning, verdict = capsys.readouterr().out.splitlines()
    assert warning.startswith("warning  backend 'negate'") and verdict.split() == ["ok", "m"]
    assert main(["check", str(write_files(tmp_path / "misnamed", None, "model.pkl"))]) == 1
    assert "model.savedmodel or model.joblib" in capsys.readouterr().out


def test_model_platform_may_name_a_third_party_backend(site):
    def listing(platform):
        return ServerConfig(
            model_config_list={"config": [{"name": "m", "base_path": "/m", "model_platform": platform}]}
        )

    assert checked_models(listing("sklearn"))[0].model_platform == "sklearn"
    with pytest.raises(ConfigError, match="'sklearn'"):
        checked_models(listing("xgboost"))


def test_reading_configs_imports_no_framework(site, tmp_path):
    code = """
import sys
from shoal_cluster.config import backends
assert all(map(backends.find_backend, backends.backend_names())) and "shoal_sklearn" in sys.modules
print(sorted({"joblib", "onnxruntime", "sklearn", "tensorflow", "torch"} & sys.modules.keys()))
"""
    environment = os.environ | {"PYTHONPATH": str(site)}
    assert subprocess.check_output([sys.executable, "-c", code], env=environment, text=True) == "[]\n"
