"""The backends that a config can name."""


def backend_names() -> list[str]:
    return ["onnxruntime", "python", "pytorch", "tensorflow"]
