"""What the journal keeps of a model's release, so that rollbacks and traffic weights outlive the server.

Every later release must read these structs. A field may be added with a default, but none may be renamed or removed.
"""

import hashlib
from pathlib import Path

import msgspec

from shoal_cluster.config.document import Document
from shoal_cluster.config.options import TRAFFIC
from shoal_cluster.repository.listing import File
from shoal_cluster.repository.revision import Revision


class Mark(msgspec.Struct, frozen=True):
    """Recognises a revision after a restart, when a copy of the repository or a new default may have changed its ID."""

    id: str
    outline: str = ""
    """A digest of its version, its config as it was written, and the names and sizes of its files."""
    stamps: str = ""
    """A digest of its files' times or ETags."""
    contents: str = ""
    """A digest of what its files hold, or "" if they were not read."""


class StoredRevision(msgspec.Struct, frozen=True):
    """All that it takes to serve a revision that the repository no longer offers."""

    mark: Mark
    version: int
    location: str
    folder: str
    files: list[tuple[str, int, str]]
    origin: str
    text: str
    is_json: bool
    config: bytes
    labels: dict[str, list[str]]
    version_labels: list[str]

    @classmethod
    def of(cls, revision: Revision, mark: Mark) -> "StoredRevision":
        return cls(
            mark=mark,
            version=revision.version,
            location=revision.location,
            folder=revision.folder,
            files=[(file.path, file.size, file.stamp) for file in revision.files],
            origin=revision.document.origin,
            text=revision.document.text,
            is_json=revision.document.is_json,
            config=revision.config,
            labels={name: list(labels) for name, labels in revision.labels.items()},
            version_labels=list(revision.version_labels),
        )

    def revision(self, model: str) -> Revision:
        return Revision(
            id=self.mark.id,
            model=model,
            version=self.version,
            location=self.location,
            files=[File(*file) for file in self.files],
            document=Document(model, self.origin, self.text, self.is_json),
            config=self.config,
            labels=self.labels,
            warnings=[],
            folder=self.folder,
            version_labels=tuple(self.version_labels),
        )


class StoredRelease(msgspec.Struct, frozen=True):
    """One model's note in the journal."""

    serial: int = 0
    """It rises with each write, which shows a journal that has lost one."""
    stable: list[StoredRevision] = []
    """What serves, apart from the candidate of a rollout."""
    previous: list[StoredRevision] = []
    went_back: bool = False
    """Whether a rollback is what replaced `previous`."""
    rejected: list[Mark] = []
    rolled_back: str = ""
    weights: dict[int, float] = {}
    split: dict[int, float | None] = {}
    """The versions, and their weights in the config, for which `weights` were given."""

    def encode(self) -> bytes:
        return msgspec.msgpack.encode(self)

    @classmethod
    def decode(cls, note: bytes) -> "StoredRelease":
        return msgspec.msgpack.decode(note, type=cls) if note else cls()


def mark_of(revision: Revision, contents: str = "") -> Mark:
    config = revision.document.parse()
    config.ClearField("instance_group")
    config.ClearField("version_policy")
    config.parameters.pop(TRAFFIC, None)
    sizes = [(file.path, file.size) for file in revision.files]
    outline = _digest(revision.version, config.SerializeToString(deterministic=True), sizes)
    return Mark(revision.id, outline, _digest([file.stamp for file in revision.files]), contents)


def contents_of(revision: Revision, copy: Path) -> str:
    """Reads each file from the copy, or else from the repository. Returns "" if neither has it as it was listed."""
    digests = []
    for file in revision.files:
        is_copied = (copy / file.path).exists()
        try:
            with open((copy if is_copied else Path(revision.location)) / file.path, "rb") as stream:
                digests.append(hashlib.file_digest(stream, "sha256").digest())
        except OSError:
            return ""
        if not is_copied and not file.is_in(Path(revision.location)):
            return ""
    return _digest(digests)


def _digest(*facts: object) -> str:
    return hashlib.sha256(msgspec.msgpack.encode(facts)).hexdigest()[:32]
