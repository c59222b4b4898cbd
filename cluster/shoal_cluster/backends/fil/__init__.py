"""The backend for forests from XGBoost, LightGBM and Treelite, under the name that Triton gives it."""

from shoal_cluster.config.registration import BuiltInRegistration

FILES = {
    "xgboost": "xgboost.model",
    "xgboost_json": "xgboost.json",
    "xgboost_ubj": "xgboost.ubj",
    "lightgbm": "model.txt",
    "treelite_checkpoint": "checkpoint.tl",
}
"""The default file of each `model_type`."""

REGISTRATION = BuiltInRegistration(
    name="fil",
    implementation=f"{__name__}.backend:ForestBackend",
    files=dict.fromkeys(FILES.values(), ""),
    parameters=(
        "model_type",
        "output_class",
        "is_classifier",
        "predict_proba",
        "threshold",
        "cpu_nthread",
        "xgboost_allow_unknown_field",
    ),
    package="treelite",
    extra="fil",
    needs_naming=True,
    shared_files=("*",),
    check="shoal_cluster.backends.loading:check_by_loading",
)
