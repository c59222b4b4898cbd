"""Serves the steps that a model's home sends to one of its instances."""

from functools import partial

import msgspec

from shoal_cluster.backends.stepping import ModelStepper
from shoal_cluster.instance.thread import ModelThread
from shoal_cluster.runtime.links.channel import Channel, Receiver
from shoal_cluster.scheduling.messages import Ping, Pong
from shoal_cluster.sequences.holder import Holder
from shoal_cluster.sequences.messages import Adopt, Advance, Forget


class StatefulService:
    """Runs the messages of a model's home on the model's thread, in the order in which they arrive."""

    def __init__(self, stepper: ModelStepper, thread: ModelThread) -> None:
        self._holder = Holder(stepper)
        self._thread = thread
        self._newest = (0, 0)
        # Nothing happens when a channel closes, because the next home adopts its sequences.
        self.receiver = Receiver(
            msgspec.msgpack.Decoder(Adopt | Advance | Forget | Ping), self._receive, lambda _: None, poller=thread
        )

    def _receive(self, channel: Channel, message: Adopt | Advance | Forget | Ping) -> None:
        if isinstance(message, Ping):
            channel.send(Pong())
        elif (sender := (message.epoch, channel.number)) >= self._newest:
            # A message that was held up on a channel which its home has given up would undo later steps.
            self._newest = sender
            self._thread.submit(partial(self._handle, channel, message))

    def _handle(self, channel: Channel, message: Adopt | Advance | Forget) -> None:
        if reply := self._holder.handle(message):
            channel.send(reply)
