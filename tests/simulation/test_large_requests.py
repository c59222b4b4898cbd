"""Requests that run in parts or in slices, on models that call sequences or treat a request's rows as a whole."""

import math
from unittest import mock

import numpy as np
import pytest

from shoal_cluster.core.errors import Code
from shoal_cluster.core.request import Failure, Request, Response
from shoal_cluster.core.tenants import LOWEST_PRIORITY
from shoal_cluster.core.tensors import Tensor
from shoal_cluster.routing.scope import Scope
from tests.simulation import models
from tests.simulation.scripted import Sent
from tests.simulation.test_hidden_refusals import calling
from tests.simulation.test_revisions import serving
from tests.simulation.test_runs import log_of, refusing_calls, to_log


def column(values):
    return Tensor.from_array(np.float32(list(values)).reshape(-1, 1))


def send_rows(s, model, values, router=0, **fields):
    sent, request = Sent(s.routers[router]), Request({"x": column(values)}, may_split=True, **fields)
    gateway = sent.router.gateway
    sent.router.post("client", lambda: gateway.submit(gateway.resolve(model), request, sent.reply, math.inf, Scope()))
    return sent


def rows_of(sent):
    return models.values_in(sent.results[-1].outputs["y"])


def batches_of(rows):
    return mock.patch.object(models, "_TENSORS", models._TENSORS.replace("size: 2", f"size: {rows}"))


def logging_rows(*, above=0, ignores_failures=False):
    def serve(caller, batch, request):
        values = models.values_in(request.inputs["x"])
        for value in values:
            result = to_log(caller, batch, value) if value > above else None
            if isinstance(result, Failure) and not ignores_failures:
                return Failure(Code.INTERNAL, result.message)
        return Response({"y": column(values)})

    return calling(serve, "caller")


def test_parts_step_a_sequence_in_order_although_the_first_reached_none():
    with logging_rows(above=2) as s:
        s.say("history", 0, start=True, sequence_id="log")
        s.delays["caller"] = [0.01, 0.01, 0.5]
        sent = send_rows(s, "caller", range(1, 11))
        s.wait(10)
        assert (rows_of(sent), log_of(s)) == (list(range(1, 11)), [0, *range(3, 11)])


@pytest.mark.parametrize(("before", "after"), [(2, 2), (2, 4), (4, 2)])
def test_a_repeat_steps_no_row_twice_whatever_has_become_of_the_batch_size(before, after):
    with logging_rows() as s:
        s.say("history", 0, start=True, sequence_id="log")
        with batches_of(before):
            s.world.deployments[0].load("caller", 2)
        s.wait(5)
        s.delays["caller"] = [0.01, 0.01, 0.01, 2] if before == 2 else [0.01, 2]
        send_rows(s, "caller", [1, 2, 3, 4], request_id="k")
        s.wait(1)
        s.kill(s.routers[0])
        with batches_of(after):
            s.world.deployments[0].load("caller", 3)
        s.wait(4)
        repeat = send_rows(s, "caller", [1, 2, 3, 4], router=1, request_id="k")
        s.wait(8)
        assert rows_of(repeat) == [1, 2, 3, 4] if before == after else repeat.answer == "UNKNOWN unknown"
        assert log_of(s) == [0, 1, 2, 3, 4]


def test_a_repeat_does_not_make_up_for_a_part_that_has_hidden_a_refusal():
    with refusing_calls(True, True), logging_rows(ignores_failures=True) as s:
        s.say("history", 0, start=True, sequence_id="log")
        s.delays["caller"] = [0.01, 0.01, 0.01, 2]
        send_rows(s, "caller", [1, 2, 3, 4], request_id="k")
        s.wait(1)
        s.kill(s.routers[0])
        repeat = send_rows(s, "caller", [1, 2, 3, 4], router=1, request_id="k")
        s.wait(8)
        assert (repeat.answer, log_of(s)) == ("UNKNOWN unknown", [0, 3, 4])


@pytest.mark.parametrize("values", [[9, 5, 8, 7, 3, 2, 1, 0], [5, 9, 8, 7, 3, 2, 1, 0], [5, 5, 8, 7, 3, 2, 1, 0]])
def test_a_model_that_sorts_a_requests_rows_gets_them_together(values):
    def run(model, requests, execution):
        rows = [models.values_in(request.inputs["x"]) for request in requests]
        model.instance.thread.sleep(0.03 * sum(map(len, rows)))
        return [Response({"y": column(sorted(own))}) for own in rows]

    with (
        batches_of(8),
        mock.patch.multiple(models.Echo, run=run, tells_requests_apart=True),
        serving("python_echo") as s,
    ):
        for rows, priority in [*[([1], 0)] * 4, ([4] * 8, LOWEST_PRIORITY), (values, LOWEST_PRIORITY)]:
            sent = send_rows(s, "python_echo", rows, priority=priority)
            s.wait(2)
        assert rows_of(sent) == sorted(values)
