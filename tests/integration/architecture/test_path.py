"""The manual lists the files that a request really crosses."""

import json
import os
import re
import time
from collections import Counter

from tests.support.models import ROOT, XY, scaler, write_model
from tests.support.serving import Served
from tests.support.waiting import eventually

REQUESTS = 1000
COUNTER = """
import collections, json, os, sys, threading, time

calls = collections.Counter()

def count(frame, event, argument):
    if event == "call" and "/shoal" in (path := frame.f_code.co_filename):
        calls[path] += 1

def publish():
    while True:
        path = os.path.join(os.path.dirname(__file__), str(os.getpid()))
        with open(path, "w") as file:
            json.dump([time.time(), dict(calls)], file)
        os.replace(path, path + ".json")
        time.sleep(0.1)

if any("default_worker" in argument for argument in sys.orig_argv):
    threading.Thread(target=publish, daemon=True).start()
    threading.setprofile(count)
    sys.setprofile(count)
"""


def calls_by_file(folder, pids):
    def published():
        reports = [json.loads((folder / f"{pid}.json").read_text()) for pid in pids]
        return all(at > asked for at, _ in reports) and reports

    asked = time.time()
    return sum((Counter(calls) for _, calls in eventually(published)), Counter())


def test_the_path_of_a_request_is_as_the_manual_says(tmp_path):
    write_model(tmp_path / "models", "m", XY + "dynamic_batching {}", scaler(2))
    (tmp_path / "sitecustomize.py").write_text(COUNTER)
    paths = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    with Served(tmp_path / "models", env=os.environ | {"PYTHONPATH": paths}) as server:
        pids = [server.status()["routers"][0]["pid"], server.instances("m")[0]["pid"]]
        before = calls_by_file(tmp_path, pids)
        assert [server.y("m") for _ in range(REQUESTS)] == [2] * REQUESTS
        calls = calls_by_file(tmp_path, pids) - before
    crossed = {os.path.relpath(path, ROOT) for path, count in calls.items() if count >= REQUESTS}
    section = (ROOT / "docs/architecture.md").read_text().partition("## The path of a request")[2].partition("\n## ")[0]
    listed = set(re.findall(r"\]\(\.\./([\w/]+\.py)\)", section))
    assert {path for path in crossed if path.startswith(("cluster", "deployments"))} == listed
