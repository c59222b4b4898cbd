"""The backend for a model.py, which holds either a `shoal.Model` or a `TritonPythonModel`."""

from shoal_cluster.config.registration import BuiltInRegistration

REGISTRATION = BuiltInRegistration(
    name="python",
    implementation=f"{__name__}.importing:open_backend",
    files={"model.py": ""},
    parameters=None,
    check=f"{__name__}.outline:check_revision",
)
