"""Lets a stream go on after its instance has died, if a second run repeats what the reader has or goes on from it."""

import zlib
from collections.abc import Iterable

from shoal_cluster.core.errors import Applied, Code
from shoal_cluster.core.reply import Reply
from shoal_cluster.core.request import Failure, Response, Result
from shoal_cluster.core.tensors import FLOAT_TYPES
from shoal_cluster.core.witness import Summary, are_alike, summary_of

CUT_SHORT = Failure(
    Code.INTERNAL,
    "the instance died, or the sequence left it, after it had begun to respond, and those responses could not be "
    "repeated",
)
_MAX_FLOAT_BYTES = 2**18
_MAX_TEXT_BYTES = 2**18
_SUMMARY_BYTES = 128  # This is roughly what a summary costs beyond its data.


class _Witness:
    """A summary of some responses, of bounded size."""

    __slots__ = ("_checksum", "_floats", "_room_bytes", "count")

    def __init__(self) -> None:
        self.count = self._checksum = 0
        self._floats: list[Summary] = []
        self._room_bytes = _MAX_FLOAT_BYTES

    def add(self, response: Response) -> None:
        self.count += 1
        checksum = self._checksum ^ 1  # This marks where a response ends.
        for name, tensor in response.outputs.items():
            checksum ^= hash((name, tensor.datatype, tensor.shape)) & 0xFFFFFFFF
            if tensor.datatype in FLOAT_TYPES and self._room_bytes > 0:
                self._floats.append(summary := summary_of(tensor))
                self._room_bytes -= len(summary.data) + len(summary.blocks or b"") + _SUMMARY_BYTES
            else:
                checksum = zlib.crc32(tensor.data, checksum)
        self._checksum = zlib.crc32(b"\0", checksum)

    def matches(self, other: "_Witness") -> bool:
        """Floats may differ a little, as they do in batches of other sizes, unless there are too many to keep."""
        return self._checksum == other._checksum and all(map(are_alike, self._floats, other._floats))


class Delivered:
    """The responses that a request's reader has had."""

    __slots__ = ("_rerun", "_sent", "_text")

    def __init__(self) -> None:
        self._sent = _Witness()
        self._rerun: _Witness | None = None
        self._text: bytearray | None = bytearray()

    def resume(self) -> str | None:
        """Returns the text from which the next run must go on. If there is none, that run must start again."""
        if self._text is not None and self._sent.count:
            return self._text.decode()
        self.rewind()
        return None

    def rewind(self) -> None:
        """Expects the responses to start again from the first."""
        self._rerun = _Witness() if self._sent.count else None

    def admit(self, result: Result) -> Result | None:
        """Returns the result if it is new, None if the reader has it, and CUT_SHORT if the runs differ."""
        if isinstance(result, Failure):
            return result
        if (rerun := self._rerun) is None:
            self._sent.add(result)
            if self._text is None or result.text is None or len(self._text) > _MAX_TEXT_BYTES:
                self._text = None
            else:
                self._text += result.text.encode()
            return result
        if result.final:
            return CUT_SHORT
        rerun.add(result)
        if rerun.count == self._sent.count:
            if not self._sent.matches(rerun):
                return CUT_SHORT
            self._rerun = None
        result.acknowledge()
        return None


def send_rest(reply: Reply, delivered: Delivered | None, results: Iterable[Result]) -> None:
    """Sends a stored answer, less the responses that its reader has had."""
    if delivered:
        delivered.rewind()
    for result in results:
        if admitted := delivered.admit(result) if delivered else result:
            reply.send(CUT_SHORT.marked(Applied.YES) if admitted is CUT_SHORT else admitted)
