"""A running server, as a Python object."""

import contextlib
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Self, TypeAlias, Unpack

import numpy as np
import numpy.typing as npt
from google.protobuf import text_format
from tqdm import tqdm

from shoal.client.connection import Connection, wait
from shoal.client.jobs import Answer, BatchJob
from shoal.client.requests import Request, RequestOptions, SequenceFlags
from shoal.client.responses import ResponseFuture
from shoal.client.sessions import Session
from shoal_cluster.backends.model import Model
from shoal_cluster.config.document import Document
from shoal_cluster.config.spec import config_type
from shoal_cluster.core.errors import ConfigError, ShoalError
from shoal_cluster.core.tenants import LOWEST_PRIORITY
from shoal_cluster.core.tensors import DTYPES, Array, datatype_of, is_untyped, to_tensor
from shoal_protos.model_config_pb2 import ModelConfig
from shoal_protos.serving_pb2 import ModelSpec

if TYPE_CHECKING:
    import ray.data

Tensors: TypeAlias = Mapping[str, tuple[npt.DTypeLike, Sequence[int]]]
"""Maps each tensor to its type, as numpy or KServe names it, and its dims without the batch dimension."""


class Server:
    """A handle to a running server, made by `shoal.serve` or `shoal.connect`. Threads and Ray tasks may share it."""

    def __init__(
        self, connection: Connection, reconnect: Callable[[], "Server"], cleanup: contextlib.ExitStack
    ) -> None:
        self._connection = connection
        self._reconnect = reconnect
        self._cleanup = cleanup

    def infer(
        self, model: str, inputs: Mapping[str, Any], *, version: int | None = None, **options: Unpack[RequestOptions]
    ) -> dict[str, Array]:
        return self._request(model, inputs, version, options).infer().outputs

    def infer_async(
        self, model: str, inputs: Mapping[str, Any], *, version: int | None = None, **options: Unpack[RequestOptions]
    ) -> ResponseFuture:
        return self._request(model, inputs, version, options).infer_async()

    def map(
        self,
        model: str,
        rows: Iterable[Any],
        *,
        version: int | None = None,
        priority: int = LOWEST_PRIORITY,
        outputs: Sequence[str] = (),
        return_errors: bool = False,
        wait_s: float = 600,
        progress: bool = True,
    ) -> Iterator[Answer]:
        """Yields the outputs for each row, in order. A row maps each input to a value without the batch dimension.

        A bad row raises its error or, with `return_errors`, yields it. It waits up to `wait_s` for a restart.
        """
        job = self._job(model, version, priority, outputs, wait_s)
        return _reported(job, rows, return_errors=return_errors, progress=progress)

    def map_dataset(
        self,
        model: str,
        dataset: "ray.data.Dataset",
        *,
        inputs: Mapping[str, str] | None = None,
        version: int | None = None,
        priority: int = LOWEST_PRIORITY,
        outputs: Sequence[str] = (),
        error_column: str = "",
        wait_s: float = 600,
    ) -> "ray.data.Dataset":
        """Adds a column for each output to a dataset of Ray Data. `inputs` names the column of each input.

        A bad row fails the job or, with `error_column`, gets its message there and nulls for outputs.
        """
        from shoal.client.datasets import map_dataset

        make_job = partial(self._job, model, version, priority, outputs, wait_s, batches_per_instance=1)
        return map_dataset(dataset, make_job, inputs, error_column)

    def predict(
        self,
        model: str,
        inputs: Mapping[str, npt.ArrayLike],
        *,
        version: int | str | None = None,
        signature: str = "",
        outputs: Sequence[str] = (),
    ) -> dict[str, Array]:
        """Runs TensorFlow Serving's Predict on any model. A `version` that is a string is a label.

        Over gRPC, tensors travel in pieces both ways, so they may be larger than any message.
        """
        model_spec = ModelSpec(name=model, signature_name=signature)
        if isinstance(version, str):
            model_spec.version_label = version
        elif version is not None:
            model_spec.version.value = version
        needs_types = any(map(is_untyped, inputs.values()))
        types = (
            wait(self._connection.datatypes(model, str(version) if type(version) is int else "")) if needs_types else {}
        )
        tensors = {name: to_tensor(name, value, types.get(name, "")) for name, value in inputs.items()}
        return {name: t.to_array() for name, t in wait(self._connection.predict(model_spec, tensors, outputs)).items()}

    def create_request(self, model: str, version: int | None = None, **options: Unpack[RequestOptions]) -> Request:
        fields: dict[str, Any] = dict(options)
        start, end = fields.pop("start", False), fields.pop("end", False)
        request = Request(self._connection, model, version, **fields)
        if start or end:
            request.flags |= SequenceFlags(bool(start) | bool(end) << 1)
        return request

    def create_session(self, model: str, version: int | None = None) -> Session:
        """Opens a session, which stays on the version that it starts with, whatever is loaded later."""
        chosen = "" if version is None else str(version)
        handle = wait(self._connection.open_session(model, chosen))
        return Session(self._connection, handle, wait(self._connection.datatypes(model, chosen)))

    def load(
        self,
        model: str | type[Model],
        *,
        name: str = "",
        inputs: Tensors | None = None,
        outputs: Tensors | None = None,
        max_batch_size: int = 64,
        config: str = "",
    ) -> str:
        """Loads a model of the repository by name, or serves a class. Returns the name once it serves everywhere.

        A class is named after itself unless `name` is given. `config` is further text for its config.pbtxt.
        """
        if isinstance(model, str):
            if name or inputs or outputs or config:
                raise ConfigError("a model of the repository has its own name and config; give only its name")
            wait(self._connection.load(model))
            return model
        if not (isinstance(model, type) and issubclass(model, Model)):
            raise ConfigError(f"{model!r} is not a subclass of shoal.Model; give the class itself")
        name = name or model.__name__
        if "/" in name or name.startswith("."):
            raise ConfigError(f"{name!r} cannot name a model; leave out slashes and leading dots")
        text = _config_text(name, inputs or {}, outputs or {}, max_batch_size, config)
        wait(self._connection.load_class(name, text, model))
        return name

    def unload(self, model: str) -> None:
        wait(self._connection.unload(model))

    def set_traffic(self, model: str, weights: Mapping[int, float]) -> None:
        """Splits the requests that name no version among loaded versions. Empty weights return to the config's."""
        wait(self._connection.split(model, {str(version): float(weight) for version, weight in weights.items()}))

    def rollback(self, model: str) -> None:
        """Ends a rollout, or returns to the previous revision. Returns once that serves everywhere."""
        wait(self._connection.roll_back(model))

    def status(self) -> dict[str, Any]:
        """Returns what `shoal status --json` prints."""
        return dict(wait(self._connection.status()))

    def close(self) -> None:
        """Disconnects, and stops the server if `shoal.serve` started it. Closing twice is harmless."""
        self._cleanup.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Callable[[], "Server"], tuple[()]]:
        return self._reconnect, ()

    def _job(
        self, model: str, version: int | None, priority: int, outputs: Sequence[str], wait_s: float, **more: int
    ) -> BatchJob:
        return BatchJob(
            self._connection, model, "" if version is None else str(version), priority, outputs, wait_s, **more
        )

    def _request(self, model: str, inputs: Mapping[str, Any], version: int | None, options: RequestOptions) -> Request:
        request = self.create_request(model, version, **options)
        for name, data in inputs.items():
            request.add_input(name, data)
        return request


def _reported(job: BatchJob, rows: Iterable[Any], *, return_errors: bool, progress: bool) -> Iterator[Answer]:
    with (
        tqdm(desc=job.model, total=operator.length_hint(rows) or None, unit="row", disable=not progress) as bar,
        contextlib.closing(job.run(rows)) as answers,
    ):
        for index, answer in enumerate(answers):
            if isinstance(answer, ShoalError) and not return_errors:
                answer.args = (f"row {index}: {answer}",)
                raise answer
            bar.update()
            yield answer


def _config_text(model: str, inputs: Tensors, outputs: Tensors, max_batch_size: int, user_text: str) -> str:
    """Returns the config.pbtxt of a class. The user's text comes first, so that errors give its own line numbers."""
    given = Document(model, "config.pbtxt", user_text).parse()
    config = ModelConfig(max_batch_size=max_batch_size)
    for entries, tensors in ((config.input, inputs), (config.output, outputs)):
        for name, description in tensors.items():
            try:
                dtype, dims = description
                datatype = dtype if isinstance(dtype, str) and dtype in DTYPES else datatype_of(np.dtype(dtype))
                entry = entries.add(name=name, data_type=config_type(datatype), dims=dims or [1])
            except (TypeError, ValueError) as error:
                raise ConfigError(f"describe tensor {name!r} as in (np.float32, [-1]): {error}") from None
            if not dims and max_batch_size:
                entry.reshape.SetInParent()
    if max_batch_size and not given.HasField("dynamic_batching") and not given.HasField("sequence_batching"):
        config.dynamic_batching.SetInParent()
    return f"{user_text}\n{text_format.MessageToString(config)}"
