"""Rewrites the figures of the manual and the README, each of which follows a comment that names its section."""

import contextlib
import functools
import io
import os
import platform
import re
import subprocess
from collections.abc import Callable
from pathlib import Path

import ray

from benchmarks.peers import ROOT
from benchmarks.rounds import Plan

PAGES = [ROOT / "docs/performance.md", ROOT / "docs/scale.md", ROOT / "README.md"]
FIGURES = re.compile(r"(<!-- bench (.*?) -->\n).*?(<!-- end -->)", re.S)


def rewrite(run: Callable[[list[str]], None]) -> None:
    """`run` prints a section, given its command line. Nothing is written unless all of them succeed."""

    @functools.cache
    def output_of(arguments: str) -> str:
        print(arguments, flush=True)
        with contextlib.redirect_stdout(io.StringIO()) as output:
            run(arguments.split())
        print(output.getvalue(), flush=True)
        return f"\n{output.getvalue().strip()}\n\n"

    if _git("status", "--porcelain"):
        raise SystemExit("commit your changes first, so that the figures are those of one commit")
    texts = [FIGURES.sub(lambda found: found[1] + output_of(found[2]) + found[3], page.read_text()) for page in PAGES]
    for page, text in zip(PAGES, texts, strict=True):
        page.write_text(text)


def machine(plan: Plan) -> None:
    processor = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()) or [platform.machine()]
    print(
        f"All figures are of commit `{_git('rev-parse', '--short', 'HEAD')}`, on {len(os.sched_getaffinity(0))} cores "
        f"({processor[0]}), with Python {platform.python_version()} and Ray {ray.__version__}."
    )


def _git(*arguments: str) -> str:
    return subprocess.check_output(["git", *arguments], cwd=ROOT, text=True).strip()
