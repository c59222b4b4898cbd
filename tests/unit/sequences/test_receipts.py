from shoal_cluster.sequences.journal import KEY_BYTES, Receipt
from shoal_cluster.sequences.receipts import Receipts


def keep(receipts, key, size, now=0):
    assert receipts.get(key, now) is None
    receipts.keep(key, Receipt(b"f", True, bytes(size)), now)


def sizes(receipts, keys, now=0):
    return [(receipt := receipts.get(key, now)) and len(receipt.answer) for key in keys]


def test_a_key_lasts_exactly_the_window():
    receipts = Receipts(window_s=10, max_bytes=2**20)
    keep(receipts, b"a", 1)
    keep(receipts, b"b", 2, now=5)
    assert [sizes(receipts, [b"a", b"b"], now) for now in (9.99, 10, 15)] == [[1, 2], [None, 2], [None, None]]


def test_the_oldest_answers_are_evicted_and_then_there_is_no_room_for_keys():
    receipts = Receipts(window_s=10, max_bytes=3 * KEY_BYTES + 200)
    for key in (b"a", b"b", b"c"):
        assert receipts.has_room(1)
        keep(receipts, key, 100)
    assert sizes(receipts, [b"a", b"b", b"c"]) == [0, 100, 100] and not receipts.has_room(1)


def test_expiry_gives_back_all_the_room_whether_or_not_an_answer_was_evicted():
    receipts = Receipts(window_s=10, max_bytes=2 * KEY_BYTES + 100)
    for now in (0, 10, 20):
        keep(receipts, b"a", 100, now)
        keep(receipts, b"b", 100, now)
        assert sizes(receipts, [b"a", b"b"], now) == [0, 100]
