"""What the journal holds is derived as the first release derived it. Each value here came from f199bab."""

from types import SimpleNamespace

import numpy as np
import pytest

from shoal_cluster.backends.calls import OutgoingCalls
from shoal_cluster.core.errors import Applied, Code
from shoal_cluster.core.request import Failure, KeyOrigin, Request, Response, derive_key
from shoal_cluster.core.tensors import Tensor
from shoal_cluster.core.trace import Trace
from shoal_cluster.routing import journaled_model, sessions
from shoal_cluster.routing.admission import complete
from shoal_cluster.routing.scope import Scope
from shoal_cluster.sequences import answers, stored
from tests.support.specs import spec_of

X = Tensor("FP32", (1, 1), np.float32([[2]]).tobytes())
INPUTS = {"x": X, "a": Tensor("UINT8", (1,), b"a")}
STEP = Request(
    INPUTS,
    ("z", "y"),
    "i",
    {"b": 1.5, "a": True, "c": "t", "d": -2},
    priority=2,
    timeout_us=3,
    sequence_id=7,
    start=True,
    end=True,
    request_id="é",
)
BY_POLICY = Request(INPUTS, request_id=-1, by_policy={"p": {"x": X}}, key_origin=KeyOrigin.DERIVED)


@pytest.mark.parametrize(
    ("request_", "scope", "key", "fingerprint"),
    [
        (Request(INPUTS, request_id=1), Scope(), "6301", "7023c306512ba4eba5605fa3769602e7"),
        (STEP, Scope(pinned=True), "63a2c3a9", "f9d97ac3f4eb0da2f6f2a4094dc11fcd"),
        (BY_POLICY, Scope(session="s", callable=9), "64ff", "50a8e6caafc1cebb5feac0b757d64f3b"),
        (
            Request({"x": Tensor("FP32", (1,), b"", b"ref")}, request_id=2),
            Scope(),
            "6302",
            "a48074a31db5af33cb83387b4b3ef3f8",
        ),
    ],
)
def test_keys_and_fingerprints(request_, scope, key, fingerprint):
    served = SimpleNamespace(spec=SimpleNamespace(version=3))
    assert [part.hex() for part in journaled_model._identity(served, request_, scope)] == [key, fingerprint]


def test_scopes_and_a_sessions_correlation_id():
    assert [answers.scope_of(*given).hex() for given in [(7,), ("7",), (2**64 - 1,), (0, "handle")]] == [
        "07",
        "a137",
        "cfffffffffffffffff",
        "c2a116aa910d147bd5bdacc2f1cc4430148955f450654ed756e9c93de1b1e1d2",
    ]
    served = [SimpleNamespace(spec=SimpleNamespace(sequence_id_type=kind)) for kind in (str, int)]
    assert [sessions._sequence_id(each, "handle") for each in served] == ["c2a116aa910d147b", 7012257818221120061]


def test_the_keys_of_an_ensembles_steps_and_of_a_models_calls():
    first, forked, call = Request({}), Request({}), Request({}, sequence_id="id")
    derive_key(first, "m", Request({}, request_id=1), 0)
    derive_key(forked, "m", Request({}, request_id="k", sequence_id=7, session="ab"), -1, 2)
    OutgoingCalls(Request({}, request_id=1)).begin("m", "target", call)
    assert [request.request_id for request in (first, forked, call)] == [
        "b1ddfcc718e261e5de9b350734b096a2",
        "fe8258c2c08b1a353785f183009deaa7",
        "bbc50f94fc775c16d8f7075d9d546992",
    ]


def test_a_callables_fingerprint():
    assert answers.digest_of(stored.encode((("x",), ("y",)))).hex() == "b2dc4b432f9b2518caf262fe4bb1b393"


@pytest.mark.parametrize(
    ("key", "given_id", "seed", "sequence_id"), [(1, 0, 728237946, 8188690635816437626), ("k", 7, 722987465, 7)]
)
def test_a_seed_and_the_id_of_a_lone_iterative_request(key, given_id, seed, sequence_id):
    spec = spec_of(
        """max_batch_size: 2 input { name: "x" data_type: TYPE_FP32 dims: 1 }
        input { name: "seed" data_type: TYPE_INT64 dims: 1 optional: true }
        model_transaction_policy { decoupled: true } sequence_batching { iterative_sequence: true }"""
    )
    complete(spec, request := Request({"x": X}, request_id=key, sequence_id=given_id))
    assert (request.inputs["seed"].to_array().item(), request.sequence_id, request.incidental) == (
        seed,
        sequence_id,
        (),
    )


@pytest.mark.parametrize(
    ("request_", "data"),
    [
        (
            STEP,
            "dc00130682a17895a446503332920101c40400000040c000a16195a555494e54389101c40161c00092a17aa179a16984a162cb3ff8"
            "000000000000a161c3a163a174a164fe020307c3c3a2c3a9c0c0c000a000a090",
        ),
        (
            BY_POLICY,
            "dc00130682a17895a446503332920101c40400000040c000a16195a555494e54389101c40161c00090a0c0000000c2c2ff81a17081"
            "a17895a446503332920101c40400000040c000c0c000a001a090",
        ),
    ],
)
def test_logged_requests(request_, data):
    assert (
        stored.decode_request(bytes.fromhex(data)) == request_ == stored.decode_request(stored.encode_request(request_))
    )


@pytest.mark.parametrize(
    ("results", "data"),
    [
        ([Response({"x": X}, {"n": 1}, 2)], "970081a17895a446503332920101c40400000040c00081a16e0102c0c3c0"),
        (
            [Response({"x": X}, None, 2, final=False), Response({}, None, 2)],
            "920592970081a17895a446503332920101c40400000040c000c002c0c2c0970080c002c0c3c0",
        ),
        ([Failure(Code.INTERNAL, "no", Applied.YES)], "94010da26e6fc2"),
        (
            [Response({}, None, 2, Trace(model="m"))],
            "970080c0028ca56d6f64656ca16da776657273696f6e00a46e6f6465a0a8696e7374616e6365a0aa62617463685f73697a6500a671"
            "756575656400a76261746368656400ab7472616e7366657272656400af636f6d707574655f7374617274656400ad636f6d70757465"
            "5f656e64656400a866696e697368656400a86368696c6472656e90c3c0",
        ),
    ],
)
def test_stored_answers(results, data):
    assert list(stored.decode_results(bytes.fromhex(data))) == results
    assert list(stored.decode_results(stored.encode_results(results))) == results
