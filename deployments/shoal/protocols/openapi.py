"""Describes the HTTP routes in OpenAPI's format. The description is made from the routes, so it misses none."""

import re
from collections.abc import Iterable
from typing import Any

import msgspec

from shoal.transports.access import Permission
from shoal.transports.api import Api, expand_groups
from shoal.transports.http_routes import Route

_WILDCARD = re.compile(r"\(\[[^\]]+\][^()]*\)")
_NAMES = {"models": "model", "versions": "version", "labels": "label", "region": "region"}
_SUMMARIES = {
    "/infer": "Runs a model on tensors, in KServe's format",
    "/generate": "Runs a model on a flat JSON object",
    "/generate_stream": "Runs a model on a flat JSON object, and sends an event for each response",
    ":predict": "Runs a model, in TensorFlow Serving's format",
    ":classify": "Classifies examples",
    ":regress": "Gives a number for each example",
    "/embeddings": "Gives a vector for each text",
    "/chat/completions": "Gives the next message of a chat",
    "/completions": "Continues a prompt",
    "/rerank": "Orders documents by their relevance to a query",
    "/live": "Succeeds while the router runs",
    "/ready": "Succeeds while the server or the model is ready",
    "/healthz": "Succeeds while the router takes traffic",
    "/config": "Gives a model's completed config",
    "/stats": "Gives the counts and times of requests",
    "/index": "Lists the models in the repositories",
    "/load": "Loads a model, or loads it again",
    "/unload": "Unloads a model",
    "/rollback": "Returns a model to its previous revision",
    "/traffic": "Splits a model's requests among its versions",
    "/register": "Registers a region of shared memory",
    "/unregister": "Forgets regions of shared memory",
    "/shoal/status": "Describes the whole cluster",
    "/status": "Lists the regions of shared memory",
    "/stop": "Stops the server",
    "/setting": "Reads or changes the trace settings",
    "/logging": "Reads or changes the log settings",
    "/v1/models": "Lists the models",
    "/v2": "Describes the server",
    "/openapi.json": "Gives this description",
    "/metadata": "Describes a model's signatures",
    "}": "Describes a model",
}


class Description(Api):
    """The route that serves the description of some APIs."""

    def __init__(self, apis: Iterable[Api]) -> None:
        own = Route("GET", r"/openapi\.json", lambda exchange: exchange.respond(200, [document]))
        document = msgspec.json.encode(describe([*(route for api in apis for route in api.routes()), own]))
        self._route = own

    def routes(self) -> list[Route]:
        return [self._route]


def describe(routes: list[Route]) -> dict[str, Any]:
    kinds = list(dict.fromkeys(route.body for route in routes if route.body))
    references, schemas = msgspec.json.schema_components(kinds, ref_template="#/components/schemas/{name}")
    paths: dict[str, dict[str, Any]] = {}
    for route in (route for route in routes if not route.fallback):
        schema = references[kinds.index(route.body)] if route.body else {"type": "object"}
        for path in sorted(expand_groups(_WILDCARD.sub("*", route.pattern))):
            path = re.sub(r"(\w+)/\*", lambda match: f"{match[1]}/{{{_NAMES.get(match[1], 'name')}}}", path) or "/"
            paths.setdefault(path, {})[route.method.lower()] = _operation(route, path, schema)
    return {
        "openapi": "3.1.0",
        "info": {"title": "Shoal", "version": "1"},
        "paths": paths,
        "components": {"schemas": schemas, "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}},
    }


def _operation(route: Route, path: str, schema: dict[str, Any]) -> dict[str, Any]:
    operation: dict[str, Any] = {
        "summary": next((text for end, text in _SUMMARIES.items() if path.endswith(end)), "Serves the status page"),
        "parameters": [
            {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
            for name in re.findall(r"{(\w+)}", path)
        ],
        "responses": {"200": {"description": "Success"}, "default": {"description": "JSON with the key `error`"}},
        "security": [] if route.permission is Permission.NONE else [{"token": []}, {}],
    }
    if route.method == "POST":
        operation["requestBody"] = {"required": bool(route.body), "content": {"application/json": {"schema": schema}}}
    return operation
