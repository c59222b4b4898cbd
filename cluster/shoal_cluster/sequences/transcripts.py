"""Keeps the responses of the keyed streams that are running, within one bound, so that they can be stored."""

from dataclasses import dataclass, field

from shoal_cluster.core.request import Response
from shoal_cluster.core.tensors import size_of

_RESPONSE_BYTES = 512  # This is roughly what a kept response costs beyond its tensors.


@dataclass(slots=True, eq=False)
class Transcript:
    """The responses that one stream has given so far."""

    responses: list[Response] = field(default_factory=list)
    size_bytes: int = 0
    is_whole: bool = True
    """It is False once they have been dropped for lack of room."""


class Transcripts:
    """Those of one router. Past the limit, the largest is dropped."""

    def __init__(self, limit_bytes: int) -> None:
        self._room_bytes = limit_bytes
        self._kept: dict[Transcript, None] = {}

    def add(self, transcript: Transcript, response: Response) -> None:
        if not transcript.is_whole:
            return
        size_bytes = size_of(response.outputs) + _RESPONSE_BYTES
        transcript.responses.append(response)
        transcript.size_bytes += size_bytes
        self._kept[transcript] = None
        self._room_bytes -= size_bytes
        while self._room_bytes < 0:
            self.drop(max(self._kept, key=lambda kept: kept.size_bytes))

    def drop(self, transcript: Transcript) -> None:
        self._kept.pop(transcript, None)
        self._room_bytes += transcript.size_bytes
        transcript.responses, transcript.size_bytes, transcript.is_whole = [], 0, False
