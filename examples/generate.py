"""Continues a text with DistilGPT2, a token at a time. The text is the same even if an instance is killed midway.

shoal serve --model-repository examples/models
python examples/generate.py "The fish swam"
"""

import argparse
from collections.abc import Iterator
from typing import Any

from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import shoal


def load_tokenizer() -> Any:
    tokenizer = Tokenizer.from_file(hf_hub_download("distilbert/distilgpt2", "tokenizer.json"))
    # From version 1 of the tokenizers package, a tokenizer must be compiled before it is used.
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


def generate(server: shoal.Server, prompt: str, length: int) -> Iterator[str]:
    tokenizer = load_tokenizer()
    tokens = [tokenizer.encode(prompt).ids]
    with server.create_session("distilgpt2") as session:
        step = session.make_callable(feed=["tokens"], fetch=["next_token"])
        for _ in range(length):
            (tokens,) = step(tokens)
            yield tokenizer.decode(tokens[0].tolist())


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("prompt")
    parser.add_argument("--tokens", type=int, default=100)
    parser.add_argument("--url", default="localhost:8001")
    options = parser.parse_args()
    with shoal.connect(options.url) as server:
        print(options.prompt, end="")
        for piece in generate(server, options.prompt, options.tokens):
            print(piece, end="", flush=True)
        print()


if __name__ == "__main__":
    main()
