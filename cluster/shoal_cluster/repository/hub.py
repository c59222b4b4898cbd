"""Models that `--model` names: `ORG/NAME[@REVISION]` on the Hugging Face hub, a local folder or a GGUF file."""

from functools import partial
from pathlib import Path

from google.protobuf import text_format

from shoal_cluster.core.errors import ConfigError
from shoal_cluster.core.settings import Settings
from shoal_protos.model_config_pb2 import ModelConfig

_GGUF = ".gguf"
_WANTED = ["*.json", "*.txt", "*.model", "*.spm", "*.jinja", "*.safetensors"]
_OLDER_WEIGHTS = "pytorch_model*.bin"
"""The libraries read these without running their code. They are fetched for a folder that has no safetensors."""
_OTHER_FORMATS = ["onnx/*", "openvino/*", "coreml/*", "original/*", "consolidated*"]


def name_of(source: str) -> str:
    name = Path(source if Path(source).is_absolute() else source.partition("@")[0]).name
    return name.removesuffix(_GGUF)


def is_local(source: str) -> bool:
    return source.endswith(_GGUF) or Path(source).expanduser().is_dir()


def config_of(source: str, settings: Settings) -> ModelConfig:
    config = ModelConfig(backend="llama_cpp" if source.endswith(_GGUF) else "transformers")
    config.parameters["model"].string_value = source
    if settings.model_precision != "fp32" and config.backend == "transformers":
        config.parameters["precision"].string_value = settings.model_precision
    if settings.model_instances > 1:
        config.instance_group.add(count=settings.model_instances)
    return config


def write_configs(settings: Settings, repository: Path) -> dict[str, list[str]]:
    """Gives each model a folder with a config, and returns the folders by name."""
    found: dict[str, list[str]] = {}
    for source in dict.fromkeys(settings.model):
        if (name := name_of(source)) in found:
            raise ConfigError(f"--model names two models that would both be served as {name!r}; leave one out")
        path, text = repository / name / "config.pbtxt", text_format.MessageToString(config_of(source, settings))
        if not path.exists() or path.read_text() != text:  # A newer file would look like a change in poll mode.
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
        found[name] = [str(path.parent)]
    return found


def fetch(source: str, *, with_code: bool = False) -> Path:
    """Returns a model's folder. A download goes to the hub's own cache, and shows its progress."""
    if Path(source).is_absolute():
        if not Path(source, "config.json").exists():
            raise ConfigError(f"{source} has no config.json; name a folder that save_pretrained wrote")
        return Path(source)
    if source.startswith((".", "~")):
        raise ConfigError(f"{source} is not a model of the hub; give a folder by its absolute path")
    repository, _, revision = source.partition("@")
    try:
        from huggingface_hub import snapshot_download
    except ImportError:
        raise ConfigError("this model needs huggingface_hub; install Shoal with its `transformers` extra") from None
    download = partial(snapshot_download, repository, revision=revision or None, ignore_patterns=_OTHER_FORMATS)
    try:
        folder = Path(download(allow_patterns=[*_WANTED, *["*.py"] * with_code]))
        parts = [path.parent for path in folder.rglob("config.json") if not any(path.parent.glob("*.safetensors"))]
        if wanted := [str(part.relative_to(folder) / _OLDER_WEIGHTS) for part in parts if "Pooling" not in part.name]:
            download(allow_patterns=wanted)
        return folder
    except Exception as error:  # The library has many, from several HTTP clients.
        reason = " ".join(str(error).split())[:300]
        raise ConfigError(f"{source!r} is no folder, and cannot be fetched from the hub: {reason}") from None
