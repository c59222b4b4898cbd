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


class Description(Api):
    """The route that serves the description of some APIs."""

    def __init__(self, apis: Iterable[Api]) -> None:
        own = Route.get(r"/openapi\.json", "Gives this description", lambda exchange: exchange.respond(200, [document]))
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
        "summary": route.summary,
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
