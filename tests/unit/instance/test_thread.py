import asyncio
import socket
import threading

import uvloop

from shoal_cluster.instance.thread import ModelThread


def test_sockets_are_read_by_the_idle_model_thread_and_by_the_loop_while_a_job_blocks():
    async def run():
        thread, (near, far), readers = ModelThread(), socket.socketpair(), asyncio.Queue()
        loop = asyncio.get_running_loop()

        def read():
            near.recv(1)
            loop.call_soon_threadsafe(readers.put_nowait, threading.current_thread().name)

        async def reader():
            far.send(b"x")
            return await asyncio.wait_for(readers.get(), 30)

        thread.add_reader(near.fileno(), read)
        seen = [await reader()]
        for _ in range(2):  # The first slow job is a surprise, and the second is expected.
            entered, release = threading.Event(), threading.Event()
            thread.submit(lambda entered=entered, release=release: (entered.set(), release.wait()))
            await asyncio.to_thread(entered.wait)
            seen.append(await reader())
            release.set()
            while not thread._waiting:
                await asyncio.sleep(0)
            seen.append(await reader())
        thread.remove_reader(near.fileno())
        return seen

    here = threading.current_thread().name
    assert uvloop.run(run()) == ["model", here, "model", here, "model"]
