"""A backend that serves a scikit-learn estimator saved with `joblib.dump(estimator, "MODEL/1/model.joblib")`.

The file is a pickle and can run any code, so serve only files that you trust.
"""

from pathlib import Path

import numpy as np

import shoal

REGISTRATION = shoal.BackendRegistration(
    name="sklearn",
    implementation="shoal_sklearn:SklearnModel",
    files={"model.joblib": "sklearn_joblib"},
    parameters=["method"],
    package="sklearn",
)

# The datatype for each of numpy's kinds of result. Any other kind is taken for strings.
DATATYPES = {"b": ("BOOL", np.bool_), "i": ("INT64", np.int64), "u": ("INT64", np.int64), "f": ("FP64", np.float64)}


class SklearnModel(shoal.BackendModel):
    """An estimator whose `predict`, or the method that the parameter `method` names, is called on each batch."""

    def __init__(self, path: Path, context: shoal.ModelContext) -> None:
        import joblib  # Only instances come here. The controller imports this module too, for the registration.

        estimator = joblib.load(path)
        method = context.parameters.get("method", "predict")
        if not hasattr(estimator, method):
            raise shoal.ConfigError(f"{type(estimator).__name__} has no {method!r}; correct the parameter 'method'")
        self._predict = getattr(estimator, method)

        # An estimator does not declare its result, so one row is run to find the type and the shape.
        sample = self._predict(np.zeros((1, estimator.n_features_in_), np.float32))
        datatype, self._dtype = DATATYPES.get(sample.dtype.kind, ("BYTES", np.str_))
        self.inputs = {"features": shoal.TensorMetadata("FP32", (-1, estimator.n_features_in_))}
        self.outputs = {"prediction": shoal.TensorMetadata(datatype, (-1, *sample.shape[1:]))}

    def infer(self, inputs: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        return {"prediction": self._predict(inputs["features"]).astype(self._dtype)}
