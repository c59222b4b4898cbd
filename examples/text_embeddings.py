"""Turns text into embeddings with an ensemble of a tokenizer, MiniLM and mean pooling.

MiniLM is unmodified. Padding lets sentences of different lengths share its batches.
"""

import shutil
import tempfile
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import shoal

HUB = "Xenova/all-MiniLM-L6-v2"
FEEDS = ("input_ids", "attention_mask", "token_type_ids")
SENTENCES = ["A cat sits on the mat.", "A kitten is asleep on the rug.", "Shares fell.", "The market dropped sharply."]

MINILM = """
max_batch_size: 32
instance_group { count: 1 }
dynamic_batching { max_queue_delay_microseconds: 50000 }
parameters { key: "shoal.pad_inputs" value { string_value: "{input_ids: 0, attention_mask: 0, token_type_ids: 0}" } }
parameters { key: "shoal.trim_outputs" value { string_value: "[last_hidden_state]" } }
"""
ENSEMBLE = f"""
platform: "ensemble"
input {{ name: "text" data_type: TYPE_STRING dims: 1 }}
output {{ name: "embedding" data_type: TYPE_FP32 dims: 384 }}
ensemble_scheduling {{
  step {{
    model_name: "Tokenize" model_version: -1
    input_map {{ key: "text" value: "text" }}
    {" ".join(f'output_map {{ key: "{name}" value: "{name}" }}' for name in FEEDS)}
  }}
  step {{
    model_name: "minilm" model_version: -1
    {" ".join(f'input_map {{ key: "{name}" value: "{name}" }}' for name in FEEDS)}
    output_map {{ key: "last_hidden_state" value: "states" }}
  }}
  step {{
    model_name: "Pool" model_version: -1
    input_map {{ key: "states" value: "states" }}
    output_map {{ key: "embedding" value: "embedding" }}
  }}
}}
"""


class Tokenize(shoal.Model):
    """The model that turns one sentence into MiniLM's inputs."""

    def load(self, context):
        tokenizer = Tokenizer.from_file(hf_hub_download(HUB, "tokenizer.json"))
        # From version 1 of the tokenizers package, a tokenizer must be compiled before it is used.
        self.tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer

    def infer(self, inputs):
        encoding = self.tokenizer.encode(inputs["text"][0].decode())
        ids = np.array(encoding.ids[: sum(encoding.attention_mask)], np.int64)  # The tokenizer's padding is dropped.
        return dict(zip(FEEDS, (ids, np.ones_like(ids), np.zeros_like(ids)), strict=True))


class Pool(shoal.Model):
    """The model that averages the token states of each sentence into one vector of length 1."""

    def infer(self, inputs):
        mean = inputs["states"].mean(axis=1)
        return {"embedding": mean / np.linalg.norm(mean, axis=1, keepdims=True)}


def write_repository(folder: Path) -> Path:
    for name, config in (("minilm", MINILM), ("embed", ENSEMBLE)):
        (folder / name / "1").mkdir(parents=True)
        (folder / name / "config.pbtxt").write_text(config)
    shutil.copyfile(hf_hub_download(HUB, "onnx/model.onnx"), folder / "minilm/1/model.onnx")
    return folder


def main() -> None:
    settings = {"model_control_mode": "explicit", "allow_http": False, "allow_grpc": False, "allow_metrics": False}
    with tempfile.TemporaryDirectory() as folder, shoal.serve(write_repository(Path(folder)), **settings) as server:
        server.load(
            Tokenize, inputs={"text": (str, [1])}, outputs=dict.fromkeys(FEEDS, (np.int64, [-1])), max_batch_size=0
        )
        server.load(Pool, inputs={"states": (np.float32, [-1, 384])}, outputs={"embedding": (np.float32, [384])})
        server.load("embed")

        alone = [server.infer("embed", {"text": [sentence]})["embedding"] for sentence in SENTENCES]
        futures = [server.infer_async("embed", {"text": [sentence]}, trace=True) for sentence in SENTENCES]
        for sentence, future, expected in zip(SENTENCES, futures, alone, strict=True):
            response = future.result()
            np.testing.assert_allclose(response["embedding"], expected, atol=1e-4)
            similarity, batch = response["embedding"] @ alone[0], response.trace.children[1].batch_size
            print(f"{similarity:5.2f}  in a batch of {batch}  {sentence}")


if __name__ == "__main__":
    main()
