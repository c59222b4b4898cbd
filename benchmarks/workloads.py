"""What is sent in each comparison, and what the right answer is."""

import contextlib
import functools
import shutil
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download


@dataclass(frozen=True)
class Workload:
    """The inputs of one request to a model, and the output that is expected."""

    model: str
    inputs: dict[str, np.ndarray]
    output: str
    expected: np.ndarray
    tolerance: float = 1e-4


@functools.cache
def minilm_file() -> str:
    return hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")


@contextlib.contextmanager
def repository_of(*models: str) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as name:
        for model in models:
            shutil.copytree(Path(__file__).parent / "models" / model, Path(name, model))
            if model == "minilm":
                Path(name, model, "1/minilm.onnx").symlink_to(minilm_file())
        yield Path(name)


def tiny() -> Workload:
    a, b = np.arange(32, dtype=np.float32).reshape(2, 1, 16)
    return Workload("tiny", {"INPUT0": a, "INPUT1": b}, "OUTPUT0", a + b)


def image() -> Workload:
    pixels = np.random.default_rng(0).random((1, 3, 224, 224), np.float32)
    return Workload("image", {"IMAGE": pixels}, "MEAN", pixels.mean().reshape(1, 1))


def minilm() -> Workload:
    ids = np.array([[101, *range(2000, 2014), 102]])
    return Workload("minilm", {"input_ids": ids}, "embedding", embed(ids))


def embed(ids: np.ndarray) -> np.ndarray:
    """Computes the embeddings with ONNX Runtime directly, without a server."""
    feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    return _minilm_session().run(None, feeds)[0].mean(axis=1)


@functools.cache
def _minilm_session() -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 2
    # Threads that kept spinning would slow down whatever is measured next.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(minilm_file(), options)


WORKLOADS: dict[str, Callable[[], Workload]] = {"tiny": tiny, "image": image, "minilm": minilm}
