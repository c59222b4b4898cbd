"""What the three kinds of pretrained model have in common."""

import abc

from shoal_cluster.backends.model import Model
from shoal_cluster.core.errors import InvalidRequest
from shoal_cluster.core.tensors import Array

MAX_CHARACTERS_PER_TOKEN = 100
"""Text is measured by this before it is tokenised, which would hold up the other requests if it were huge."""


class Pretrained(Model):
    """A model that one of Hugging Face's libraries loads."""

    batch_size = 64

    @abc.abstractmethod
    def __init__(self, folder: str, device: str, trust_remote_code: bool) -> None: ...

    @abc.abstractmethod
    def tensors(self) -> str:
        """Returns the inputs and outputs of its config."""


def tensor(kind: str, name: str, datatype: str, size: int = 1, *, optional: bool = False) -> str:
    return f'{kind} {{ name: "{name}" data_type: TYPE_{datatype} dims: {size} {"optional: true" * optional} }}\n'


def texts(strings: Array) -> list[str]:
    try:
        return [string.decode() for string in strings.flat]
    except UnicodeDecodeError:
        raise InvalidRequest("the text is not UTF-8") from None
