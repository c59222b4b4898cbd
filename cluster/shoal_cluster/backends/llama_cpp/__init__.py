"""The backend for GGUF files, which runs llama.cpp's server."""

from shoal_cluster.config.registration import BuiltInRegistration

REGISTRATION = BuiltInRegistration(
    name="llama_cpp",
    implementation=f"{__name__}.backend:LlamaCppBackend",
    files={"*.gguf": ""},
    parameters=("model", "context_size", "arguments", "share_prompts"),
    source_parameter="model",
)
