"""Measures models of the hub against their own libraries, and a trivial stream against Triton's."""

import contextlib
import http.client
import itertools
import json
import queue
import select
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import tritonclient.grpc

from benchmarks import servers
from benchmarks.rounds import Plan
from tests.support.clients import ONE, inputs_for
from tests.support.models import XY, write_model
from tests.support.pipelines import DECOUPLED

EMBEDDER, GENERATOR = "sentence-transformers/all-MiniLM-L6-v2", "distilbert/distilgpt2"
SENTENCES = (Path(__file__).parent / "sentences.txt").read_text().splitlines()
HEADER = "| Case | Ratio (min-max) | First | Second |\n|---|--:|--:|--:|"
Post = Callable[..., contextlib.AbstractContextManager[http.client.HTTPResponse]]
_TOKENS = 48
_COUNTER = """
    import numpy as np
    import triton_python_backend_utils as pb

    class TritonPythonModel:
        def execute(self, requests):
            for request in requests:
                x, sender = pb.get_input_tensor_by_name(request, "x").as_numpy(), request.get_response_sender()
                for _ in range(int(x[0, 0])):
                    sender.send(pb.InferenceResponse([pb.Tensor("y", x)]))
                sender.send(flags=pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
"""


def compare(plan: Plan, case: str, first: Callable[[], float], second: Callable[[], float]) -> None:
    _, *rounds = [(first(), second()) for _ in range(plan.rounds + 1)]
    ratios, medians = [a / b for a, b in rounds], map(statistics.median, zip(*rounds, strict=True))
    spread = f"**{statistics.median(ratios):.2f}** ({min(ratios):.2f}-{max(ratios):.2f})"
    print(f"| {case} | {spread} | {' | '.join(f'{median:,.1f}' for median in medians)} |", flush=True)


def rate_of(seconds: float, work: Callable[[], int], clients: int = 1) -> float:
    """Returns the units of work in a second, where `work` says how many it did."""

    def client(number: int) -> int:
        return sum(work() for _ in itertools.takewhile(lambda _: time.monotonic() < began + seconds, itertools.count()))

    began = time.monotonic()
    with ThreadPoolExecutor(clients) as pool:
        return sum(pool.map(client, range(clients))) / (time.monotonic() - began)


def poster(server: servers.Server, model: str) -> Post:
    """Returns a function that posts. OpenAI's client would take a large share of the cores that the model needs."""
    idle: queue.SimpleQueue[http.client.HTTPConnection] = queue.SimpleQueue()

    @contextlib.contextmanager
    def post(path: str, **body: object) -> Iterator[http.client.HTTPResponse]:
        connection = idle.get()
        if connection.sock and select.select([connection.sock], [], [], 0)[0]:  # The server has closed it meanwhile.
            connection.close()
        data = json.dumps({"model": model} | body).encode()
        connection.request("POST", f"/v1/{path}", data, {"Content-Type": "application/json"})
        response = connection.getresponse()
        assert response.status == 200, response.read()
        yield response
        response.read()
        idle.put(connection)

    for _ in range(32):
        idle.put(http.client.HTTPConnection(server.http))
    return post


@contextlib.contextmanager
def serve(model: str, *flags: str) -> Iterator[Post]:
    with tempfile.TemporaryDirectory() as empty, servers.shoal(Path(empty), f"--model={model}", *flags) as server:
        yield poster(server, model)


def passages(count: int) -> list[str]:
    """Returns texts that each pass MiniLM's 256 tokens, or nearly."""
    return [" ".join(itertools.islice(itertools.cycle(SENTENCES), first, first + 16)) for first in range(count)]


def generation(plan: Plan) -> None:
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(GENERATOR)
    library = transformers.AutoModelForCausalLM.from_pretrained(GENERATOR)

    def chat(text: str, tokens: int) -> contextlib.AbstractContextManager[http.client.HTTPResponse]:
        usage = {"stream": True, "stream_options": {"include_usage": True}}
        return post("chat/completions", messages=[{"role": "user", "content": text}], max_tokens=tokens, **usage)

    def tokens() -> int:
        with chat(next(texts), _TOKENS) as response:
            return json.loads(response.read().split(b"data: ")[-2])["usage"]["completion_tokens"]

    def first_served(text: str) -> float:
        began = time.monotonic()
        with chat(text, 4) as response:
            response.readline()
            return time.monotonic() - began

    def first_bare(text: str) -> float:
        began = time.monotonic()
        library.generate(**tokenizer(text, return_tensors="pt"), max_new_tokens=1, pad_token_id=tokenizer.eos_token_id)
        return time.monotonic() - began

    def median_ms(first: Callable[[str], float]) -> float:
        return 1e3 * statistics.median(map(first, SENTENCES[:15]))

    texts = itertools.cycle(SENTENCES)
    print(HEADER)
    with serve(GENERATOR) as post:
        rate = partial(rate_of, plan.seconds, tokens)
        compare(plan, "Tokens/s with 8 chats ÷ with one", partial(rate, 8), rate)
        case = "Milliseconds to the first token ÷ the library's"
        compare(plan, case, partial(median_ms, first_served), partial(median_ms, first_bare))


def streams(plan: Plan) -> None:
    def responses(server: servers.Server) -> float:
        def stream() -> int:
            client.async_stream_infer("counter", inputs_for(tritonclient.grpc, {"x": 1000 * ONE}))
            return sum(results.get(timeout=60) is not None for _ in range(1000))

        with tritonclient.grpc.InferenceServerClient(server.grpc) as client:
            results: queue.SimpleQueue[object] = queue.SimpleQueue()
            client.start_stream(lambda result, error: results.put(result))
            return rate_of(plan.seconds, stream)

    with tempfile.TemporaryDirectory() as folder:
        write_model(folder, "counter", 'backend: "python" instance_group { kind: KIND_CPU }' + XY + DECOUPLED, _COUNTER)
        with servers.shoal(Path(folder)) as ours, servers.triton(Path(folder)) as theirs:
            print(HEADER)
            compare(plan, "A trivial stream's responses/s ÷ Triton's", *(partial(responses, s) for s in (ours, theirs)))
