"""Serves the `tiny` model on mosec."""

import argparse
import sys

import numpy as np

parser = argparse.ArgumentParser()
parser.add_argument("--http-port")
if __name__ == "__main__":  # mosec reads the command line when it is imported.
    sys.argv[1:] = ["--address=127.0.0.1", f"--port={parser.parse_known_args()[0].http_port}", "--log-level=error"]

import mosec  # noqa: E402


class Tiny(mosec.Worker):
    """A mosec worker that adds the two inputs of each request in a batch."""

    def forward(self, requests: list[dict]) -> list[list[float]]:
        a, b = (np.array([request[name] for request in requests], np.float32) for name in ("INPUT0", "INPUT1"))
        return (a + b).tolist()


if __name__ == "__main__":
    server = mosec.Server()
    server.append_worker(Tiny, max_batch_size=64, max_wait_time=1)
    server.run()
