"""The backend for the models of the Hugging Face hub."""

from shoal_cluster.config.registration import BuiltInRegistration

_OF_PIPELINES = ("top_k", "aggregation_strategy", "max_pixels", "max_seconds")

REGISTRATION = BuiltInRegistration(
    name="transformers",
    implementation=f"{__name__}.backend:open_backend",
    files={"config.json": ""},
    parameters=("model", "task", "trust_remote_code", "truncate", "max_tokens", "precision", "runs_on", *_OF_PIPELINES),
    package="sentence_transformers",
    extra="transformers",
    needs_naming=True,
    source_parameter="model",
    check=f"{__name__}.check:check_revision",
)
