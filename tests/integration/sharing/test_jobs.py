"""Requests with more rows than a batch, and `Server.map`."""

import itertools
import os
import signal

import numpy as np
import pytest
import tritonclient.grpc

import shoal
from tests.integration.sharing.clients import column, connect
from tests.support.clients import error_of, inputs_for


@pytest.fixture
def api(server):
    with connect(server) as connected:
        yield connected


def test_any_number_of_rows_comes_back_in_order(api):
    texts = [["word " * (n % 7)] for n in range(1001)]
    outputs = api.infer("words", {"text": texts})
    assert [[text.decode()] for (text,) in outputs["echo"]] == texts
    assert outputs["prompt_tokens"][:, 0].tolist() == [n % 7 for n in range(1001)]
    assert api.infer("piped_rows", column(range(130)))["y"][:, 0].tolist() == list(range(130))


def test_a_stock_client_is_refused_as_by_triton_unless_it_asks(server):
    inputs, headers = inputs_for(tritonclient.grpc, column(range(65))), {"authorization": "Bearer admin"}
    with server.grpc_client() as client:
        assert len(client.infer("rows", inputs, headers=headers | {"shoal-split-rows": "true"}).as_numpy("y")) == 65
        assert "batch-size must be <= 64" in error_of(client.infer, "rows", inputs, headers=headers)[1]


def test_with_a_key_the_whole_is_applied_once_and_its_parts_in_order(server, api):
    api.infer("sum", column([0]), correlation_id=77, start=True)
    with connect(server, router=1) as other:
        answers = [each.infer("adder", column([1] * 20), request_id="all")["y"][:, 0].tolist() for each in (api, other)]
    assert answers == [[8] * 8 + [16] * 8 + [20] * 4] * 2
    with pytest.raises(shoal.InvalidRequest, match="different request"):
        api.infer("adder", column([1] * 24), request_id="all")
    assert api.infer("sum", column([0]), correlation_id=77, end=True)["y"].item() == 20


def test_one_version_of_an_ensembles_step_runs_all_the_parts(api):
    assert all(len(np.unique(api.infer("piped_either", column([1] * 64))["y"])) == 1 for _ in range(6))


def test_a_map_takes_each_row_as_it_was_when_it_was_yielded(api):
    def reusing(buffer):
        for buffer[0] in range(6):
            yield buffer

    assert [each["y"][0] for each in api.map("rows", reusing(np.zeros(1, np.float32)))] == list(range(6))


def test_outputs_that_cannot_be_joined_are_an_error(api):
    with pytest.raises(shoal.InvalidRequest, match="cannot be joined; send at most 64 rows"):
        api.infer("longest", column([1] * 64 + [2]), priority=1)


def test_a_map_reads_only_a_little_ahead_and_shows_its_progress(api, capsys):
    numbers = itertools.count()
    answers = api.map("words", ("word " * (n % 5) for n in numbers), outputs=["prompt_tokens"])
    assert [each["prompt_tokens"].item() for each in itertools.islice(answers, 100)] == [n % 5 for n in range(100)]
    answers.close()
    assert next(numbers) <= 100 + 4 * 2 * 4 and "words: 100row" in capsys.readouterr().err


def test_a_map_reports_each_bad_row_and_goes_on(api):
    rows = [{"x": [1]}, {"x": [-1]}, {"x": [2, 2]}, {"z": [3]}, {"x": None}, [4]]
    answers = list(api.map("rows", rows, return_errors=True))
    kinds = [each["y"][0] if isinstance(each, dict) else type(each) for each in answers]
    assert kinds == [1, shoal.ModelError, 2, shoal.InvalidRequest, shoal.InvalidRequest, 4]
    with pytest.raises(shoal.ModelError, match=r"^row 1: .*negative"):
        list(api.map("rows", rows))


def test_a_map_that_no_row_could_pass_fails_at_once(api):
    with pytest.raises(shoal.NotFound):
        api.map("absent", [1])
    with pytest.raises(shoal.InvalidRequest, match="sequences"):
        api.map("sum", [1])


def test_a_map_waits_out_a_kill(server, api):
    answers = api.map("rows", np.arange(400, dtype=np.float32))
    first = next(answers)
    os.kill(server.instances("rows")[0]["pid"], signal.SIGKILL)
    assert [each["y"][0] for each in (first, *answers)] == list(range(400))
