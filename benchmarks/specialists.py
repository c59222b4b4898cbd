"""Measures the hub's models against the servers and libraries that are made for each, through OpenAI's routes."""

import base64
import contextlib
import itertools
import json
import os
import shutil
import statistics
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download

from benchmarks import servers
from benchmarks.rounds import Plan
from benchmarks.text import EMBEDDER, HEADER, SENTENCES, Post, compare, passages, poster, rate_of, serve
from benchmarks.workloads import minilm_file
from tests.support.engines import llama_server, path_with_llama_server, smollm_gguf
from tests.support.models import option

_SLOTS, _CONTEXT_TOKENS, _TOKENS = 8, 2048, 64


def embeddings(plan: Plan) -> None:
    from sentence_transformers import SentenceTransformer

    library = SentenceTransformer(EMBEDDER)
    # No server then cuts a passage, which they would do at different lengths.
    within_limit = [text for text in (" ".join(text.split()[:170]) for text in passages(96)) if _fits(library, text)]

    def bare(texts: Iterator[str], size: int) -> float:
        return rate_of(plan.seconds, lambda: len(library.encode(list(itertools.islice(texts, size)), batch_size=size)))

    def served(post: Post, texts: Iterator[str]) -> float:
        np.testing.assert_allclose(_embedding(post, text := next(texts)), library.encode(text), atol=0.01)
        return rate_of(plan.seconds, lambda: _embedding(post, next(texts)).size > 0, 32)

    print(HEADER)
    with serve(EMBEDDER) as shoal, serve(EMBEDDER, "--model-precision=bf16") as in_bf16, _infinity() as infinity:
        for name, texts in (("sentences", itertools.cycle(SENTENCES)), ("passages", itertools.cycle(within_limit))):
            best = max((2, 4, 8, 16, 32), key=lambda size: max(bare(texts, size), bare(texts, size)))
            ours, alone = partial(served, shoal, texts), partial(bare, texts, best)
            case = f"MiniLM, {name}/s with 32 clients"
            compare(plan, f"{case} ÷ Infinity on ONNX", ours, partial(served, infinity, texts))
            compare(plan, f"{case} ÷ Sentence Transformers at its best batch, {best}", ours, alone)
            compare(plan, "The same, with Shoal in `bf16`", partial(served, in_bf16, texts), alone)


def _fits(library, text: str) -> bool:
    return len(library.tokenizer(text, verbose=False)["input_ids"]) <= library.max_seq_length


def _embedding(post: Post, text: str) -> np.ndarray:
    with post("embeddings", input=[text], encoding_format="base64") as response:
        return np.frombuffer(base64.b64decode(json.load(response)["data"][0]["embedding"]), np.float32)


@contextlib.contextmanager
def _infinity() -> Iterator[Post]:
    with tempfile.TemporaryDirectory() as name:
        (folder := Path(name, "minilm")).mkdir()
        shutil.copy(minilm_file(), folder / "model.onnx")
        for file in ("config.json", "tokenizer.json", "tokenizer_config.json"):
            shutil.copy(hf_hub_download(EMBEDDER, file), folder / file)
        with servers.infinity(folder) as server:
            yield poster(server, "minilm")


def chats(plan: Plan) -> None:
    questions, numbers = itertools.cycle(SENTENCES), itertools.count()

    def tokens(post: Post) -> int:
        messages = [{"role": "user", "content": next(questions)}]
        options = {"max_tokens": _TOKENS, "ignore_eos": True, "stream_options": {"include_usage": True}}
        with post("chat/completions", messages=messages, stream=True, **options) as response:
            return json.loads(response.read().split(b"data: ")[-2])["usage"]["completion_tokens"]

    def second_turn_ms(post: Post) -> float:
        first = [{"role": "user", "content": f"{next(numbers)}. {' '.join(SENTENCES[:25])}"}]
        with post("chat/completions", messages=first, max_tokens=8, temperature=0) as response:
            messages = [*first, json.load(response)["choices"][0]["message"], {"role": "user", "content": "Say more."}]
        began = time.monotonic()
        with post("chat/completions", messages=messages, max_tokens=2, temperature=0, stream=True) as response:
            next(line for line in response if b'"content":"' in line)
            return (time.monotonic() - began) * 1e3

    def median_ms(post: Post) -> float:
        return statistics.median(second_turn_ms(post) for _ in range(3))

    print(HEADER)
    flags = ["-m", smollm_gguf(), "-np", _SLOTS, "-c", _SLOTS * _CONTEXT_TOKENS, "-t", len(os.sched_getaffinity(0))]
    with _hosted() as shoal, servers.llama_server(llama_server(), *flags) as peer:
        one, two, bare = poster(shoal, "one"), poster(shoal, "two"), poster(peer, "smollm2")
        for count, what in ((1, "one chat"), (_SLOTS, f"{_SLOTS} chats")):
            rates = (partial(rate_of, plan.seconds, partial(tokens, post), count) for post in (one, bare))
            compare(plan, f"SmolLM2 as a GGUF file, tokens/s with {what} ÷ bare `llama-server`", *rates)
        case = "Milliseconds to the first token of a second turn, with two instances ÷ bare `llama-server`"
        compare(plan, case, partial(median_ms, two), partial(median_ms, bare))


@contextlib.contextmanager
def _hosted() -> Iterator[servers.Server]:
    """Serves the file with one instance, and with two that each have the peer's threads."""
    config = option("shoal.max_open_streams", _SLOTS) + option("context_size", _CONTEXT_TOKENS)
    config += option("arguments", f"--threads {len(os.sched_getaffinity(0))}")
    with tempfile.TemporaryDirectory() as repository:
        for count, model in enumerate(("one", "two"), 1):
            Path(repository, model, "1").mkdir(parents=True)
            Path(repository, model, "1/model.gguf").symlink_to(smollm_gguf())
            Path(repository, model, "config.pbtxt").write_text(f"{config} instance_group {{ count: {count} }}")
        with servers.shoal(Path(repository), environment=os.environ | {"PATH": path_with_llama_server()}) as server:
            yield server
