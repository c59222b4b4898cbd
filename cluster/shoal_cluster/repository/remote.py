"""Opens repositories that are URLs, in fsspec's spelling or Triton's, and finds an object as it was when listed."""

import os
import re
from collections.abc import Mapping
from typing import Any

import fsspec

_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs", "az": "azure", "abfs": "azure", "abfss": "azure"}
"""The schemes of the object stores, each with the extra of Shoal that installs its driver."""
_S3_WITH_HOST = re.compile(r"s3://(?P<scheme>https?://)?(?P<host>[^/]+:[0-9]+)/(?P<path>.+)")
_AZURE = re.compile(r"as://(?P<account>[^/.]+)(?:\.blob\.core\.windows\.net)?/(?P<path>.+)")
_STAMP_KEYS = ("ETag", "etag", "mtime", "LastModified", "created")


def in_fsspec_terms(url: str) -> tuple[str, dict[str, str]]:
    """Returns the URL and the options that fsspec needs for it."""
    if match := _S3_WITH_HOST.fullmatch(url):
        return f"s3://{match['path']}", {"endpoint_url": (match["scheme"] or "http://") + match["host"]}
    if match := _AZURE.fullmatch(url):
        key = {"account_key": os.environ["AZURE_STORAGE_KEY"]} if "AZURE_STORAGE_KEY" in os.environ else {}
        return f"az://{match['path']}", {"account_name": match["account"], **key}
    return url, {}


def open_location(location: str, **options: object) -> tuple[fsspec.AbstractFileSystem, str]:
    """Returns a file system that remembers no listing, and the path within it."""
    url, implied = in_fsspec_terms(location)
    try:
        filesystem, root = fsspec.url_to_fs(url, **implied, **options)
    except ImportError as error:
        if extra := _extra_for(location):
            raise ImportError(f"its driver is missing; install Shoal with the extra {extra!r} on every node") from error
        raise
    filesystem.invalidate_cache()
    return filesystem, root.rstrip("/")


def is_in_a_bucket(location: str) -> bool:
    """Says whether the location's bucket exists. A bucket has no folders, so an empty prefix looks like none."""
    filesystem, root = open_location(location)
    return bool(_extra_for(location) and filesystem.exists(root.partition("/")[0]))


def stamp_of(entry: Mapping[str, Any]) -> str:
    return str(next(filter(None, map(entry.get, _STAMP_KEYS)), ""))


def find_stamped(location: str, path: str, stamp: str) -> tuple[fsspec.AbstractFileSystem, str] | None:
    """Returns the object if it still has this stamp, or else the version of it that has, if its bucket keeps any."""
    filesystem, root = open_location(location)
    if has_stamp(filesystem, name := f"{root}/{path}", stamp):
        return filesystem, name
    if not _extra_for(location):
        return None
    filesystem, _ = open_location(location, version_aware=True)
    try:
        versions = filesystem.ls(name.rpartition("/")[0], detail=True, versions=True)
    except OSError:  # The folder is gone, or versions may not be listed.
        return None
    own = (entry for entry in versions if re.fullmatch(rf"{re.escape(name)}[?#].*", entry["name"]))
    return next(((filesystem, entry["name"]) for entry in own if _is_same(stamp_of(entry), stamp)), None)


def has_stamp(filesystem: fsspec.AbstractFileSystem, name: str, stamp: str) -> bool:
    """An object whose listing gave no stamp has only to exist."""
    filesystem.invalidate_cache()
    try:
        return _is_same(stamp_of(filesystem.info(name)), stamp) or not stamp
    except FileNotFoundError:
        return False


def _is_same(first: str, second: str) -> bool:
    return first.strip('"') == second.strip('"')  # Azure quotes an ETag in a header, but not in a listing.


def _extra_for(location: str) -> str | None:
    return _EXTRAS.get(in_fsspec_terms(location)[0].partition("://")[0])
