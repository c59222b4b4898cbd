import gzip
import json

import numpy as np
import pytest

from shoal.protocols.tf_serving import rest_tensors
from tests.integration.protocols.tf_serving.calls import example, floats


def post(server, path, body):
    response = server.post(f"/v1/models/{path}", body)
    assert response.ok, response.text
    return response.text


def test_rows_and_columns(server, zoo):
    x = [[1, -2.5, 3, 0], [4, 5, 6, 7]]
    expected = zoo.serving_default(floats(x))["y"]
    for rows in (x, [{"x": row} for row in x]):
        predictions = json.loads(post(server, "zoo:predict", {"instances": rows}))["predictions"]
        assert [row["same"] for row in predictions] == x
        np.testing.assert_allclose([row["y"] for row in predictions], expected, rtol=1e-6)
    for columns in (x, {"x": x, "ignored": 1}):
        np.testing.assert_allclose(
            json.loads(post(server, "zoo:predict", {"inputs": columns}))["outputs"]["y"], expected, rtol=1e-6
        )
    scaled = {"signature_name": "scale", "inputs": {"x": [[1, 2, 3, 4]], "by": 2}}
    assert post(server, "zoo/versions/7:predict", scaled) == '{"outputs":[[2.0,4.0,6.0,8.0]]}'


def test_the_best_known_example_ignores_the_declared_shape(server):
    assert post(server, "old:predict", b'{"instances": [1.0, 2.0, 5.0]}') == '{"predictions":[2.5,3.0,4.5]}'
    assert post(server, "old:predict", b'\xef\xbb\xbf{"inputs": 4}\r\n') == '{"outputs":4.0}'
    packed = server.post(
        "/v1/models/scale/labels/stable:predict",
        gzip.compress(b'{"instances": [[3]]}'),
        headers={"Content-Encoding": "gzip"},
    )
    assert packed.text == '{"predictions":[[3.0]]}'


@pytest.mark.parametrize(
    ("dtype", "values"),
    [
        ("float32", "[NaN,Infinity,-Infinity,555557.5,0.1,10000000000.0,-0.0,1.00000012]"),
        ("float64", "[0.1,0.30000000000000004,1e-300]"),
        ("float16", "[[0.5,65504.0]]"),
        ("bfloat16", "[1.5,-3.0]"),
        ("uint16", "[65535]"),
        ("uint64", "18446744073709551615"),
        ("bool", "[true,false]"),
        ("int8", "[[],[]]"),
        ("string", '["a\\"\\n",{"b64":"/wA="}]'),
    ],
)
def test_values_come_back_as_they_were_written(server, dtype, values):
    body = f'{{"signature_name": "{dtype}", "inputs": {values}}}'.encode()
    assert post(server, "zoo:predict", body) == f'{{"outputs":{values}}}'


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_any_float_makes_the_round_trip(dtype):
    values = np.frombuffer(np.random.default_rng(0).bytes(80_000), dtype)
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(
            np.array(json.loads(rest_tensors.dump(rest_tensors.shortened(values).tolist())), dtype), values
        )


def test_floats_get_six_digits_where_that_is_exact_and_otherwise_nine():
    chance = np.random.default_rng(0)
    values = (chance.normal(size=20_000).round(3) * 10.0 ** chance.integers(-20, 20, 20_000)).astype(np.float32)
    values[::2] *= np.float32(1.2345678)
    six, nine = ([float(f"{value:.{digits}g}") for value in values.tolist()] for digits in (6, 9))
    assert rest_tensors.shortened(values).tolist() == np.where(np.float32(six) == values, six, nine).tolist()


def test_only_outputs_named_bytes_are_base64(server):
    reply = json.loads(
        post(server, "zoo:predict", {"signature_name": "look_up", "instances": ["ant", {"b64": "YmVl"}]})
    )
    assert reply["predictions"][1] == {"ids": 1, "words": "bee", "words_bytes": {"b64": "YmVl"}}


def test_classify_and_regress(server, zoo):
    body = {"signature_name": "regress", "context": {"x": 4.0}, "examples": [{}, {"x": [10.0]}]}
    assert post(server, "old:regress", body) == '{"results":[4.0,7.0]}'
    ((low, high),) = json.loads(post(server, "zoo:classify", {"signature_name": "classify", "examples": [{"x": 1.0}]}))[
        "results"
    ]
    assert (low[0], high[0]) == ("low", "high")
    np.testing.assert_allclose(
        [low[1], high[1]], zoo.classify([example(x=1).SerializeToString()])["scores"][0], rtol=1e-6
    )


def test_status_metadata_and_the_list(server):
    status = [{"version": "7", "state": "AVAILABLE", "status": {"error_code": "OK", "error_message": ""}}]
    assert server.get("/v1/models/zoo").json()["model_version_status"] == status
    assert server.get("/v1/models/zoo/versions/7").json() == {"model_version_status": status}
    assert {"name": "zoo", "model_version_status": status} in server.get("/v1/models").json()["models"]
    metadata = server.get("/v1/models/old/metadata").json()
    assert metadata["model_spec"] == {"name": "old", "signature_name": "", "version": "1"}
    assert metadata["metadata"]["signature_def"]["signature_def"]["serving_default"]["inputs"]["x"] == {
        "dtype": "DT_FLOAT",
        "name": "x:0",
        "tensor_shape": {"dim": [{"size": "-1", "name": ""}, {"size": "1", "name": ""}], "unknown_rank": False},
    }


@pytest.mark.parametrize(
    ("path", "body", "status"),
    [
        ("nope:predict", {"inputs": 1}, 404),
        ("old/versions/2:predict", {"inputs": 1}, 404),
        ("old/labels/canary:predict", {"inputs": 1}, 400),
        ("old:guess", {}, 400),
        ("old:predict", b"{", 400),
        ("old:predict", [], 400),
        ("old:predict", {}, 400),
        ("old:predict", {"inputs": 1, "instances": [1]}, 400),
        ("old:predict", {"instances": []}, 400),
        ("old:predict", {"instances": [[1], [1, 2]]}, 400),
        ("old:predict", {"instances": [None]}, 400),
        ("old:predict", {"signature_name": "nope", "inputs": 1}, 400),
        ("zoo:predict", {"signature_name": "int32", "inputs": 1.0}, 400),
        ("zoo:predict", {"signature_name": "int8", "inputs": 300}, 400),
        ("zoo:predict", {"signature_name": "bool", "inputs": 1}, 400),
        ("zoo:predict", {"signature_name": "string", "inputs": {"b64": "!"}}, 400),
        ("zoo:predict", {"signature_name": "complex64", "inputs": 1}, 501),
        ("zoo:predict", {"signature_name": "count", "inputs": {}}, 400),
        ("zoo:predict", {"signature_name": "scale", "instances": [[1, 2, 3, 4]]}, 400),
        ("old:regress", {"signature_name": "regress", "examples": []}, 400),
        ("old:regress", {"signature_name": "regress", "examples": [{"x": 1}]}, 400),
        ("old:regress", {"signature_name": "regress", "examples": [{"x": [1.0, "a"]}]}, 400),
    ],
)
def test_refusals_have_upstreams_statuses(server, path, body, status):
    response = server.post(f"/v1/models/{path}", body)
    assert (response.status_code, list(response.json())) == (status, ["error"])
