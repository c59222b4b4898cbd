"""Asks the MiniLM of fetch_minilm.py how alike sentences are, with the stock Triton client.

python examples/embed.py "A cat sits on the mat." "A kitten is on the rug." "Shares fell sharply."
"""

import argparse
from typing import Any

import numpy as np
import tritonclient.grpc as triton
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer


def load_tokenizer() -> Any:
    tokenizer = Tokenizer.from_file(hf_hub_download("Xenova/all-MiniLM-L6-v2", "tokenizer.json"))
    # From version 1 of the tokenizers package, a tokenizer must be compiled before it is used.
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


def token_ids(tokenizer: Any, sentence: str) -> np.ndarray:
    """Returns the sentence's tokens, without the padding that MiniLM's tokenizer adds."""
    encoding = tokenizer.encode(sentence)
    return np.array(encoding.ids[: sum(encoding.attention_mask)], np.int64)


def embed(client: triton.InferenceServerClient, tokenizer: Any, sentence: str) -> np.ndarray:
    ids = token_ids(tokenizer, sentence)[np.newaxis]
    arrays = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    inputs = [triton.InferInput(name, ids.shape, "INT64").set_data_from_numpy(array) for name, array in arrays.items()]
    mean = client.infer("minilm", inputs).as_numpy("last_hidden_state")[0].mean(axis=0)
    return mean / np.linalg.norm(mean)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("sentences", nargs="+")
    parser.add_argument("--url", default="localhost:8001")
    options = parser.parse_args()
    tokenizer = load_tokenizer()
    with triton.InferenceServerClient(options.url) as client:
        embeddings = [embed(client, tokenizer, sentence) for sentence in options.sentences]
    for sentence, embedding in zip(options.sentences, embeddings, strict=True):
        print(f"{embedding @ embeddings[0]:5.2f}  {sentence}")


if __name__ == "__main__":
    main()
