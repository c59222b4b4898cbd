import numpy as np
import pyarrow as pa
import pytest
import ray.data

import shoal


def test_a_model_is_a_stage_of_ray_data_that_leaves_other_columns_as_they_are(server):
    values = [None if n == 5 else [float(n)] * (1 + n % 2) for n in range(300)]
    table = pa.table({"id": [None, *range(2**60, 2**60 + 299)], "values": values})
    stage = server.map_dataset("double", ray.data.from_arrow(table), inputs={"x": "values"}, error_column="error")
    rows = stage.take_all()
    assert [row["id"] for row in rows] == table["id"].to_pylist()
    assert [row["y"] and list(row["y"]) for row in rows] == [own and [2 * x for x in own] for own in values]
    assert [n for n, row in enumerate(rows) if row["error"]] == [5]


def test_tensor_columns_are_inputs_and_a_missing_column_is_named(started):
    dataset = ray.data.from_numpy(np.float32([[1, 2], [3, 4]]))
    rows = started.map_dataset("double", dataset, inputs={"x": "data"}).take_all()
    assert [list(row["y"]) for row in rows] == [[2, 4], [6, 8]]
    with pytest.raises(shoal.InvalidRequest, match="has no input 'data'"):
        started.map_dataset("double", dataset, inputs={"data": "x"})
    with pytest.raises(Exception, match="has no column 'x'"):
        started.map_dataset("double", dataset).take_all()


def test_a_driver_sends_any_number_of_rows(started):
    x = np.arange(200, dtype=np.float32).reshape(100, 2)
    assert np.array_equal(started.infer("double", {"x": x})["y"], 2 * x)
    assert np.array_equal([each["y"] for each in started.map("double", x)], 2 * x)
