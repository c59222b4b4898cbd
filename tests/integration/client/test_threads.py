import subprocess
import sys

# Making a loop is slowed until a second thread is doing the same, so that a missing lock always shows.
SCRIPT = """
import asyncio, contextlib, sys, threading
from concurrent.futures import ThreadPoolExecutor
import shoal

server, together, make_loop = shoal.connect(sys.argv[1]), threading.Barrier(2), asyncio.new_event_loop

def slowly():
    with contextlib.suppress(threading.BrokenBarrierError):
        together.wait(0.5)
    return make_loop()

asyncio.new_event_loop = slowly
with ThreadPoolExecutor(4) as threads:
    print(len({session.handle for session in threads.map(server.create_session, ["sum"] * 4)}))
print(sum(thread.name == "shoal-client" for thread in threading.enumerate()))
"""


def test_threads_can_share_a_client_from_its_first_call(started):
    command = [sys.executable, "-c", SCRIPT, started.status()["routers"][0]["grpc"]]
    run = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert run.stdout.split() == ["4", "1"], run.stderr
