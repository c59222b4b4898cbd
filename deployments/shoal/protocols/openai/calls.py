"""What all of these routes do: find the model, apply the headers, and report errors in OpenAI's shape."""

import math
import re
from collections.abc import AsyncGenerator, Mapping, Sequence
from typing import Any, ClassVar

import msgspec
import numpy as np

from shoal.protocols.kserve import elements
from shoal.protocols.parameters import apply_metadata, apply_parameters
from shoal.transports.http import Exchange
from shoal_cluster.config.spec import ModelSpec
from shoal_cluster.core.errors import CONTEXT_EXCEEDED, Applied, InvalidRequest, NotFound
from shoal_cluster.core.reply import Lot
from shoal_cluster.core.request import Failure, Request, Response, derive_key
from shoal_cluster.core.tensors import Tensor
from shoal_cluster.repository import hub
from shoal_cluster.routing.gateway import Gateway
from shoal_cluster.routing.scope import Scope
from shoal_cluster.sequences.answers import digest_of

_KINDS = {401: "authentication_error", 403: "permission_error", 404: "not_found_error", 429: "rate_limit_error"}
_CONVERSATION = "shoal-conversation"
_NO_EFFECT = (
    *("metadata", "parallel_tool_calls", "prediction", "safety_identifier", "service_tier", "store", "user"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
)
_TOKEN_IDS = "holds token IDs, and must be text; in LangChain's OpenAIEmbeddings, set check_embedding_ctx_length=False"


class Body(msgspec.Struct, kw_only=True):
    """The fields that every request has."""

    model: str
    priority: int = 0
    neutral: ClassVar[Mapping[str, Sequence[object]]] = {}
    """The parameters that Shoal lacks, with the values at which they change nothing."""


def error_body(status: int, message: str) -> dict[str, object]:
    kind = _KINDS.get(status, "invalid_request_error" if status < 500 else "server_error")
    code = CONTEXT_EXCEEDED if f"{CONTEXT_EXCEEDED}: " in message else None  # An ensemble puts its name first.
    return {"error": {"message": message, "type": kind, "param": None, "code": code}}


def fail(exchange: Exchange, error: Exception) -> None:
    """OpenAI's client repeats a call after most errors, with no key, unless a header tells it not to."""
    failure = Failure.of(error)
    applied = failure.in_place_of(exchange.applied).applied
    is_step = applied is not Applied.NO or exchange.metadata(_CONVERSATION)
    is_final = applied is Applied.YES or (is_step and not exchange.metadata("idempotency-key"))
    exchange.fail(failure, header_lines=b"X-Should-Retry: false\r\n" if is_final else b"")


def read_body(fields: dict[str, Any], kind: type[Body]) -> Any:
    """A field that `kind` lacks is refused, unless it changes nothing."""
    fields = {name: value for name, value in fields.items() if value is not None and name not in _NO_EFFECT}
    for name, value in fields.items():
        # The types are compared because `logprobs: 0` asks for something, and Python takes 0 for False.
        is_neutral = any(value == neutral and type(value) is type(neutral) for neutral in kind.neutral.get(name, ()))
        if name not in kind.__struct_fields__ and not is_neutral:
            raise InvalidRequest(f"the parameter {name[:80]!r} is not supported; leave it out")
        if name in ("input", "prompt") and isinstance(value, list) and value and isinstance(value[0], int | list):
            raise InvalidRequest(f"the parameter {name!r} {_TOKEN_IDS}")
    try:
        return msgspec.convert(fields, kind)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise InvalidRequest(f"the request is not valid: {error}") from None


class ModelCall:
    """One HTTP request to a model, which may take several of the model's own."""

    def __init__(self, gateway: Gateway, exchange: Exchange, body: Body) -> None:
        self._gateway, self._exchange = gateway, exchange
        self._name = served_name(gateway, body.model)
        served, template = gateway.resolve(self._name), Request({})
        apply_parameters(template, {"priority": body.priority} | _conversation(exchange, served.spec))
        apply_metadata(template, exchange, served)
        if _is_retry(exchange) and not template.request_id:
            template.doubt(-math.inf)  # Nothing ties it to its first attempt, so it may reach no sequence.
        self._template, self._served = template, gateway.by_weight(served, template.sequence_id or template.request_id)
        self.spec = self._served.spec
        self._body = body
        self._attempt = 0
        self.is_keyed_turn = bool(template.sequence_id and template.request_id)

    def begin_again(self) -> bool:
        """Gives the parts new keys, as the old ones would give their first answers. Returns False if that is unsafe."""
        self._attempt += 1
        return self._exchange.applied is Applied.NO

    def responses(
        self,
        inputs: dict[str, Tensor],
        outputs: list[str],
        part: int,
        parts: int,
        lot: Lot | None = None,
        affinity: int = 0,
    ) -> AsyncGenerator[Response, None]:
        template = self._template
        request = msgspec.structs.replace(template, inputs=inputs, outputs=tuple(outputs))
        request.start, request.end = template.start and part == 0, template.end and part == parts - 1
        if self._attempt:
            derive_key(request, self._name, template, part, self._attempt)
        elif part:  # The first part keeps the client's key, so that another payload under that key is refused.
            derive_key(request, self._name, template, part)
        is_first_of_many = parts > 1 and not part and request.request_id and not request.sequence_id
        whole = digest_of(msgspec.structs.replace(self._body, priority=0)) if is_first_of_many else b""
        self._served = self._gateway.renewed(self._served)
        scope = Scope(is_chosen=True, lot=None if request.sequence_id else lot, whole=whole, affinity=affinity)
        return self._gateway.responses(self._served, request, math.inf, scope, self._exchange)


def column(spec: ModelSpec, name: str, values: list[Any], *, as_rows: bool = True) -> Tensor:
    """Builds an input whose values are the rows of a batch, or else the elements of one row."""
    wanted = spec.inputs[name]
    shape = list(map(abs, wanted.shape))
    if free := [axis for axis, size in enumerate(wanted.shape) if size == -1]:
        shape[free[0 if as_rows else -1]] = len(values)
    return elements.from_json(name, wanted.datatype, tuple(shape), values)


def no_such_input(spec: ModelSpec, parameter: str, remedy: str = "leave it out") -> InvalidRequest:
    return InvalidRequest(
        f"the parameter {parameter!r} is not supported, as model {spec.name!r} has no such input; {remedy}"
    )


def total(response: Response, name: str) -> int:
    return int(np.sum(response.outputs[name].to_array())) if name in response.outputs else 0


def served_name(gateway: Gateway, name: str) -> str:
    """A hub's model also answers to ORG/NAME."""
    if "/" not in name:
        return name
    source = gateway.resolve(short := hub.name_of(name)).spec.config.parameters.get("model")
    if not source or name not in (source.string_value, source.string_value.partition("@")[0]):
        raise NotFound(f"Request for unknown model: {name[:200]!r} is not found")
    return short


def model_entry(name: str) -> dict[str, object]:
    return {"id": name, "object": "model", "created": 0, "owned_by": "shoal"}


def _is_retry(exchange: Exchange) -> bool:
    """OpenAI's client also repeats a call by itself after a broken connection, and counts its attempts."""
    return exchange.metadata("x-stainless-retry-count") not in (None, "0")


def _conversation(exchange: Exchange, spec: ModelSpec) -> dict[str, object]:
    if not (header := exchange.metadata(_CONVERSATION)):
        return {}
    name, *flags = (part.strip() for part in header.split(";"))
    if not name or set(flags) - {"start", "end"}:
        raise InvalidRequest("write the Shoal-Conversation header as NAME, 'NAME; start' or 'NAME; end'")
    is_number = spec.sequence_id_type is not str and re.fullmatch("[1-9][0-9]{0,17}", name)
    return {
        "sequence_id": int(name) if is_number else name,
        "sequence_start": "start" in flags,
        "sequence_end": "end" in flags,
    }
