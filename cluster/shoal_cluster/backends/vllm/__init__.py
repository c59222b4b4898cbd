"""The backend for Triton's `backend: "vllm"`, which runs `vllm serve`."""

from shoal_cluster.config.registration import BuiltInRegistration

REGISTRATION = BuiltInRegistration(
    name="vllm",
    implementation=f"{__name__}.backend:VllmBackend",
    files={"model.json": ""},
    parameters=("GPU_DEVICE_IDS", "ENABLE_VLLM_HEALTH_CHECK"),
    needs_naming=True,
)
