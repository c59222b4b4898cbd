"""Has the code of commit 74504a0 copy its example models into a model cache.

    python -m tests.integration.stored.record_cache CHECKOUT FOLDER

CHECKOUT has that code. FOLDER has the model repository `models`, and gets the folder `cache`.
"""

import sys
from pathlib import Path

import msgspec


def as_on_the_head(revision):
    """A copy is named after its source's place and modification times, which a checkout does not keep."""
    files = [msgspec.structs.replace(file, stamp="1700000000000000000") for file in revision.files]
    return msgspec.structs.replace(revision, location=f"/srv/models/{revision.model}", files=files)


def main(checkout, folder):
    sys.path[:0] = [str(checkout / "cluster"), str(checkout / "protos")]
    from shoal_cluster.settings import Settings

    from shoal_cluster.repository.cache import ModelCache
    from shoal_cluster.repository.revision import read_model

    cache = ModelCache(str(folder / "cache"), 2**20)
    for model in (folder / "models").iterdir():
        (revision,) = read_model(model.name, [str(model)], Settings(), 0)
        cache.open(as_on_the_head(revision), lambda file, at=model: [(at / file.path).read_bytes()], lambda *_: None)


if __name__ == "__main__":
    main(*(Path(argument).absolute() for argument in sys.argv[1:]))
