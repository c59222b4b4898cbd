"""Embeds texts from Parquet to Parquet beside online traffic, and kills the model's instance on the way.

It starts a server of its own, and needs the extras `transformers` and `data`.
"""

import argparse
import os
import signal
import statistics
import tempfile
import time
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import ray.data

import shoal

MODEL = "all-MiniLM-L6-v2"


def score(server: shoal.Server, source: Path, target: Path) -> None:
    texts = ray.data.read_parquet(str(source))
    scored = server.map_dataset(MODEL, texts, inputs={"text_input": "text"}, error_column="error")
    scored.write_parquet(str(target))


def ask_until_done(server: shoal.Server, job: Future[None], kill_after_rows: int) -> list[float]:
    """Sends five online requests a second, and returns how long each took."""
    seconds, has_killed = [], False
    while not job.done():
        began = time.monotonic()
        server.infer(MODEL, {"text_input": [["Is anybody there?"]]})
        seconds.append(time.monotonic() - began)
        status = server.status()
        if not has_killed and 64 * (status["models"][0]["successes"] - len(seconds)) > kill_after_rows:
            os.kill(pid := status["instances"][0]["pid"], signal.SIGKILL)
            print(f"Killed process {pid}.")
            has_killed = True
        time.sleep(0.2)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=20_000)
    rows = parser.parse_args().rows
    ports = {"http_port": 0, "grpc_port": 0, "metrics_port": 0}
    with (
        tempfile.TemporaryDirectory() as folder,
        shoal.serve(model=[f"sentence-transformers/{MODEL}"], instance_wait_secs=120, **ports) as server,
        ThreadPoolExecutor(1) as pool,
    ):
        source, target = Path(folder, "texts.parquet"), Path(folder, "scored")
        texts = [f"Parcel {number} left the depot on day {number % 365}." for number in range(rows)]
        texts[7] = "This one is far too long. " * 200
        pq.write_table(pa.table({"id": range(rows), "text": texts}), source, row_group_size=1000)

        job = pool.submit(score, server, source, target)
        seconds = ask_until_done(server, job, kill_after_rows=rows // 4)
        job.result()

        scored = pq.read_table(target)
        assert sorted(scored["id"].to_pylist()) == list(range(rows))
        print(f"Each of {rows} rows came out once, and {scored['embedding'].null_count} had an error:")
        print(*scored["error"].drop_null().to_pylist(), sep="\n")
        print(f"{len(seconds)} online requests took {1e3 * statistics.median(seconds):.0f} ms in the median.")


if __name__ == "__main__":
    main()
