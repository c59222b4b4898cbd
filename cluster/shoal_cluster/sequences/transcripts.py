"""Keeps the responses of the keyed streams that are running, within one bound, so that they can be stored."""

from dataclasses import dataclass, field

from shoal_cluster.core.request import Response
from shoal_cluster.core.tensors import size_of
from shoal_cluster.scheduling.budget import Account, MemoryBudget

_RESPONSE_BYTES = 512  # This is roughly what a kept response costs beyond its tensors.


@dataclass(slots=True, eq=False)
class Transcript:
    """The responses that one stream has given so far."""

    responses: list[Response] = field(default_factory=list)
    size_bytes: int = 0
    is_whole: bool = True
    """It is False once they have been dropped for lack of room."""


class Transcripts(Account):
    """Those of one router. Past the limit, the largest is dropped."""

    def __init__(self, budget: MemoryBudget, limit_bytes: int) -> None:
        super().__init__(budget, limit_bytes)
        self._kept: dict[Transcript, None] = {}

    def keep(self, transcript: Transcript, response: Response) -> None:
        if not transcript.is_whole:
            return
        size_bytes = size_of(response.outputs) + _RESPONSE_BYTES
        transcript.responses.append(response)
        transcript.size_bytes += size_bytes
        self._kept[transcript] = None
        self.add(size_bytes)
        while self.used_bytes > self.limit_bytes:
            self.shed()

    def shed(self, now: float = 0) -> bool:
        if largest := max(self._kept, key=lambda kept: kept.size_bytes, default=None):
            self.drop(largest)
        return bool(largest)

    def drop(self, transcript: Transcript) -> None:
        self._kept.pop(transcript, None)
        self.add(-transcript.size_bytes)
        transcript.responses, transcript.size_bytes, transcript.is_whole = [], 0, False
