"""`python -m tests.fuzz [LIBFUZZER FLAGS]` fuzzes all the decoders with atheris. An input's first byte picks one."""

import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["shoal", "shoal_cluster"]):
    from tests.fuzz.targets import SEEDS, run

TARGETS = list(SEEDS)

with tempfile.TemporaryDirectory() as corpus:
    for number, target in enumerate(TARGETS):
        for index, seed in enumerate(SEEDS[target]):
            Path(corpus, f"{number}-{index}").write_bytes(bytes([number]) + seed)
    flags = ["-max_total_time=300", "-timeout=5", "-rss_limit_mb=1024", *sys.argv[1:]]
    atheris.Setup([sys.argv[0], corpus, *flags], lambda data: data and run(TARGETS[data[0] % len(TARGETS)], data[1:]))
    atheris.Fuzz()
