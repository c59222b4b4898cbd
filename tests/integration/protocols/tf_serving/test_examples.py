import numpy as np
import pytest
from tensorflow_serving.apis import classification_pb2, input_pb2, regression_pb2

from tests.integration.protocols.tf_serving.calls import (
    example,
    examples,
    multi_request,
    named,
    predict_request,
    refusal,
)


def regress(stub, model, given):
    return stub.Regress.future(regression_pb2.RegressionRequest(model_spec=named(model, "regress"), input=given))


def values(result):
    return [row.value for row in result.regressions]


def classes(result):
    return [[(entry.label, entry.score) for entry in row.classes] for row in result.classifications]


def test_several_tasks_give_what_tensorflow_computes_in_task_order(stub, zoo):
    tasks = [("regress", named("zoo", "regress")), ("classify", named("zoo", "classify", 7))]
    regressed, classified = stub.MultiInference(multi_request(examples(1, -2), *tasks)).results
    serialized = [example(x=x).SerializeToString() for x in (1, -2)]
    np.testing.assert_allclose(values(regressed.regression_result), zoo.regress(serialized)["outputs"], rtol=1e-6)
    table = np.array(classes(classified.classification_result), object)
    assert table[..., 0].tolist() == [["low", "high"]] * 2
    np.testing.assert_allclose(table[..., 1].astype(float), zoo.classify(serialized)["scores"], rtol=1e-6)
    assert (classified.model_spec.signature_name, classified.model_spec.version.value) == ("classify", 7)


def test_concurrent_calls_of_two_tasks_each_are_one_execution(server, stub):
    before = server.statistics("old")["execution_count"]
    tasks = [("classify", named("old", "classify")), ("regress", named("old", "regress"))]
    calls = [stub.MultiInference.future(multi_request(examples(2 * n), *tasks)) for n in range(4)]
    for n, call in enumerate(calls):
        classified, regressed = call.result().results
        assert (classes(classified.classification_result), values(regressed.regression_result)) == (
            [[("", -n - 2)]],
            [n + 2],
        )
    assert server.statistics("old")["execution_count"] - before == 1


def test_a_bad_example_fails_only_its_sender(stub):
    bad = regress(stub, "old", input_pb2.Input(example_list={"examples": [example(other=1)]}))
    good = [regress(stub, "old", examples(2)) for _ in range(3)]
    assert refusal(bad.result) == "INVALID_ARGUMENT"
    assert [values(call.result().result) for call in good] == [[3]] * 3


def test_so_do_bytes_that_tensorflows_complaint_cannot_quote(stub):
    bad = stub.Predict.future(predict_request("zoo", "regress", inputs=[b"\xff\xfe\x01"]))
    good = [regress(stub, "zoo", examples(0)) for _ in range(3)]
    assert refusal(bad.result) == "INVALID_ARGUMENT"
    assert [values(call.result().result) for call in good] == [[7]] * 3


def test_an_example_overrides_its_context(stub):
    given = input_pb2.Input(example_list_with_context={"context": example(x=4), "examples": [example(), example(x=10)]})
    assert values(regress(stub, "old", given).result().result) == [4, 7]


def test_a_python_model_declares_signatures(stub):
    request = classification_pb2.ClassificationRequest(model_spec=named("signs", "classify"), input=examples(-2, 3))
    assert classes(stub.Classify(request).result) == [[("minus", 2)], [("plus", 3)]]
    assert values(regress(stub, "signs", examples(-2)).result().result) == [2]


REGRESS = ("regress", named("zoo", "regress"))


@pytest.mark.parametrize(
    ("given", "tasks", "code"),
    [
        ([1], [], "INVALID_ARGUMENT"),
        ([], [REGRESS], "INVALID_ARGUMENT"),
        ([1], [("regress", named("nope"))], "NOT_FOUND"),
        ([1], [REGRESS, ("classify", named("old", "classify"))], "INVALID_ARGUMENT"),
        ([1], [REGRESS, ("classify", named("", "classify"))], "INVALID_ARGUMENT"),
        ([1], [REGRESS, ("classify", named("zoo", "classify", 8))], "INVALID_ARGUMENT"),
        ([1], [REGRESS, ("classify", named("zoo", "classify", "canary"))], "INVALID_ARGUMENT"),
        ([1], [REGRESS, REGRESS], "INVALID_ARGUMENT"),
        ([1], [("regress", named("zoo", "nope"))], "INVALID_ARGUMENT"),
        ([1], [("regress", named("zoo", "classify"))], "INVALID_ARGUMENT"),
        ([1], [("classify", named("zoo"))], "INVALID_ARGUMENT"),
        ([], [("predict", named("zoo", "regress"))], "UNIMPLEMENTED"),
    ],
)
def test_refusals_have_upstreams_codes(stub, given, tasks, code):
    assert refusal(stub.MultiInference, multi_request(examples(*given), *tasks)) == code
