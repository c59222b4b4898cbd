"""What becomes of the rows and keys that the engines of format 1 wrote into the files in `migration`."""

import json
import shutil
from pathlib import Path

import pytest

from shoal_cluster.sequences import journal as j
from tests.unit.journal.driver import WINDOW_MS

FOLDER = Path(__file__).parent / "migration"


@pytest.fixture(params=["sqlite", "valkey"])
def old(request, drive, tmp_path):
    if request.param == "sqlite":
        return drive(shutil.copy(FOLDER / "1.sqlite", tmp_path))
    client = request.getfixturevalue("client")
    for key, dump in json.loads((FOLDER / "1.valkey.json").read_text()).items():
        client.restore(bytes.fromhex(key), 0, bytes.fromhex(dump))
    return request.getfixturevalue("valkey")


def test_a_row_gets_the_number_of_its_latest_step_and_goes_on(old):
    assert [old.row(scope).number for scope in (b"s", b"unstarted", b"ended")] == [3, 0, 2]
    old.write(number=4, record=b"next")
    old.engine.close()
    claimed = old.claim("b")
    assert (claimed.row.number, claimed.row.strikes, claimed.row.calling_ms) == (4, 0, None)
    assert claimed.records == [bytes(100), bytes(50), b"next"]


def test_a_request_that_called_a_sequence_from_a_shared_batch_cannot_run_again(old):
    for key in (b"cabsent", b"cleased", b"cevicted"):
        assert old.keep(key, lease_ms=1000) == j.Receipt(b"", True, b"")
    assert old.receipt(b"canswered") == j.Receipt(b"f", True, b"answer")
    assert sorted(old.claim("b").keys) == [b"c1", b"c2", b"c3", b"cabsent", b"canswered", b"cevicted", b"cleased"]


def test_the_keys_are_still_counted_and_expire(old):
    for old.max_bytes, full in ((8 * j.KEY_BYTES, False), (8 * j.KEY_BYTES - 1, True)):
        assert old.do(j.Census()).has_keys and old.full is full
    old.run_for(WINDOW_MS)
    assert sorted(old.claim("b").keys) == [b"c1", b"c2", b"c3"]
