"""The format version that guards what Shoal's processes store and exchange."""

import msgspec
import pytest

from shoal_cluster.core.formats import FORMAT_VERSION, FormatMismatch, pack, require_version, unpack


def test_a_packed_value_is_unpacked_as_the_given_type():
    assert unpack(pack({"a": [1, 2]}), dict[str, tuple[int, ...]], "the checkpoint") == {"a": (1, 2)}


@pytest.mark.parametrize("version", [FORMAT_VERSION - 1, FORMAT_VERSION + 1])
def test_another_version_is_refused_by_name_before_its_content_is_read(version):
    message = f"the checkpoint has format version {version}, but .* has version {FORMAT_VERSION}; install the same"
    with pytest.raises(FormatMismatch, match=message):
        unpack(msgspec.msgpack.encode((version, "not a number")), int, "the checkpoint")


def test_a_peer_is_accepted_only_with_this_version():
    require_version(FORMAT_VERSION, "the instance")
    with pytest.raises(FormatMismatch, match="the instance has format version None,"):
        require_version(None, "the instance")
