"""What is sent in each comparison, and what the right answer is."""

import functools
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download


@dataclass(frozen=True)
class Workload:
    model: str
    inputs: dict[str, np.ndarray]
    output: str
    expected: np.ndarray


@functools.cache
def minilm_file() -> str:
    return hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")


def build_repository(folder: Path, models: set[str]) -> Path:
    for model in models:
        shutil.copytree(Path(__file__).parent / "models" / model, folder / model)
    if "minilm" in models:
        (folder / "minilm/1/minilm.onnx").symlink_to(minilm_file())
    return folder


def tiny() -> Workload:
    a, b = np.arange(32, dtype=np.float32).reshape(2, 1, 16)
    return Workload("tiny", {"INPUT0": a, "INPUT1": b}, "OUTPUT0", a + b)


def image() -> Workload:
    pixels = np.random.default_rng(0).random((1, 3, 224, 224), np.float32)
    return Workload("image", {"IMAGE": pixels}, "MEAN", pixels.mean().reshape(1, 1))


def minilm() -> Workload:
    ids = np.array([[101, *range(2000, 2014), 102]])
    feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    expected = onnxruntime.InferenceSession(minilm_file()).run(None, feeds)[0].mean(axis=1)
    return Workload("minilm", {"input_ids": ids}, "embedding", expected)


WORKLOADS: dict[str, Callable[[], Workload]] = {"tiny": tiny, "image": image, "minilm": minilm}
