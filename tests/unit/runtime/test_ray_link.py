"""The two ends of a link between nodes, with Ray's calls delivered by hand."""

import asyncio
from concurrent.futures import Future
from types import SimpleNamespace

import msgspec

from shoal_cluster.runtime.links.channel import Receiver
from shoal_cluster.runtime.links.ray_calls import ActorEnd, CallerEnd


def test_an_actor_that_is_behind_gets_few_calls_and_then_every_frame_in_order():
    calls, received = [], []

    def remote(channel_id, parcel):
        calls.append((parcel, returned := Future()))
        return SimpleNamespace(future=lambda: returned)

    async def run():
        receiver = Receiver(msgspec.msgpack.Decoder(), lambda _, message: received.append(message), print)
        caller = CallerEnd(SimpleNamespace(exchange=SimpleNamespace(remote=remote)), "", receiver)
        actor = ActorEnd(receiver, print)
        for number in range(1000):
            caller.send(number)
            await asyncio.sleep(0)
        assert len(calls) == 8
        for parcel, returned in calls:
            actor.exchange(parcel).add_done_callback(lambda done, to=returned: to.set_result(done.result()))
            for _ in range(3):
                await asyncio.sleep(0)

    asyncio.run(run())
    assert (received, len(calls)) == (list(range(1000)), 9)
