"""Makes a model a stage of Ray Data. It works on Arrow tables, so the other columns pass through unchanged."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import ray.data

from shoal.client.jobs import Answer, BatchJob
from shoal_cluster.config.spec import TensorSpec
from shoal_cluster.core.errors import InvalidRequest, ShoalError
from shoal_cluster.core.tensors import DTYPES

_TASKS = 2
"""Each keeps one batch in flight for each instance, so one works while the other changes blocks."""
_BATCHES_PER_CALL = 16


def map_dataset(
    dataset: ray.data.Dataset, make_job: Callable[[], BatchJob], columns: Mapping[str, str] | None, error_column: str
) -> ray.data.Dataset:
    """`make_job` is called in each task too."""
    job = make_job()
    columns = dict(columns or {name: name for name in job.required_inputs})
    job.require_known("input", columns, job.capacity.inputs)
    if missing := [name for name in job.required_inputs if name not in columns]:
        raise InvalidRequest(f"model {job.model!r} also needs the input {missing[0]!r}; give its column in `inputs`")

    def infer(table: pa.Table) -> pa.Table:
        return _with_outputs(table, make_job(), columns, error_column)

    rows = _BATCHES_PER_CALL * job.batch_rows * job.capacity.instances
    tasks = ray.data.TaskPoolStrategy(size=_TASKS)
    # The tasks only wait, and must not need the cores that the instances have taken.
    return dataset.map_batches(infer, batch_size=rows, batch_format="pyarrow", compute=tasks, num_cpus=0)


def _with_outputs(table: pa.Table, job: BatchJob, columns: Mapping[str, str], error_column: str) -> pa.Table:
    names = list(job.outputs or job.capacity.outputs)
    if absent := [column for column in columns.values() if column not in table.column_names]:
        raise InvalidRequest(f"the dataset has no column {absent[0]!r}, only {table.column_names}; see `inputs`")
    if taken := [name for name in (*names, error_column) if name in table.column_names]:
        raise InvalidRequest(f"the dataset has a column {taken[0]!r} already; rename it")
    values = [_values_of(table[column]) for column in columns.values()]
    answers: list[Answer] = []
    for answer in job.run(dict(zip(columns, row, strict=True)) for row in zip(*values, strict=True)):
        if isinstance(answer, ShoalError) and not error_column:
            raise answer
        answers.append(answer)
    for name in names:
        arrays = [None if isinstance(answer, ShoalError) else answer.get(name) for answer in answers]
        table = table.append_column(name, _column_of(arrays, job.capacity.outputs[name], job.capacity.max_batch_size))
    if error_column:
        messages = [str(answer) if isinstance(answer, ShoalError) else None for answer in answers]
        table = table.append_column(error_column, pa.array(messages, pa.string()))
    return table


def _values_of(column: pa.ChunkedArray) -> list[Any]:
    """NumPy would turn a missing number into NaN, so None is kept for it, and its row is refused."""
    if column.null_count or not isinstance(column.type, pa.ExtensionType):
        return list(column.to_pylist())
    return [value for chunk in column.chunks for value in chunk.to_numpy(zero_copy_only=False)]


def _column_of(arrays: Sequence[Any], spec: TensorSpec, max_batch_size: int) -> pa.Array:
    """The type comes from the config, so that a block of bad rows has the same as any other."""
    shape, dtype = spec.shape[1:] if max_batch_size else spec.shape, DTYPES[spec.datatype]
    dtype = np.dtype(np.float32) if spec.datatype == "BF16" else dtype
    kind = pa.binary() if spec.datatype == "BYTES" else pa.from_numpy_dtype(dtype)
    rank = 0 if shape == (1,) else len(shape)
    for _ in range(rank):
        kind = pa.list_(kind)
    return pa.array(map(partial(_cell, dtype, rank), arrays), kind, size=len(arrays))


def _cell(dtype: np.dtype[Any], rank: int, array: Any) -> Any:
    if array is None:
        return None
    array = np.asarray(array, dtype)
    return array.flat[0] if not rank else array if rank == 1 else array.tolist()
