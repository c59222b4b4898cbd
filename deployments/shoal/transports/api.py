"""The interface through which an API gives the listeners its HTTP routes and gRPC methods.

The order of the APIs never decides which of them answers. Two that claim the same path are an error at start-up.
"""

import itertools
import re
from collections.abc import Iterable

from shoal.transports.grpc_methods import Methods
from shoal.transports.http_routes import Route

_WILDCARD = re.compile(r"(?:\[[^\]]+\]|\\[dw]|(?<!\\)\.)(?:[+*]|\{1,\d*\})")
_INNERMOST_GROUP = re.compile(r"\((?:\?:)?([^()]*)\)(\??)")
_ANY = "0"
"""What stands for a wildcard in an example path. It is valid both as a name and as a number."""


class Api:
    """A set of HTTP routes and gRPC methods. A subclass overrides the kinds that it has."""

    def routes(self) -> list[Route]:
        """Returns the HTTP routes. Where several of them match a request, the first is used."""
        return []

    def methods(self) -> Methods:
        return Methods()


def merge_routes(apis: Iterable[Api]) -> list[Route]:
    """Returns the routes of all the APIs. Raises ValueError if two APIs would answer the same method and path."""
    merged: list[tuple[Route, set[str]]] = []
    for api in apis:
        own = [(route._replace(api=type(api).__name__), _example_paths(route.pattern)) for route in api.routes()]
        for (first, first_paths), (second, second_paths) in itertools.product(merged, own):
            if (first.method, first.fallback) != (second.method, second.fallback):
                continue
            for path in sorted(first_paths | second_paths | _combined(first_paths, second_paths)):
                if re.fullmatch(first.pattern, path) and re.fullmatch(second.pattern, path):
                    raise ValueError(
                        f"{first.api} and {second.api} both claim {first.method} {path}; let only one of them answer it"
                    )
        merged += own
    return [route for route, _ in merged]


def merge_methods(apis: Iterable[Api]) -> Methods:
    """Returns the gRPC methods of all the APIs. Raises ValueError if two APIs have the same method."""
    merged = Methods()
    owners: dict[str, str] = {}
    for api in apis:
        own, name = api.methods(), type(api).__name__
        for path in (*own.unary, *own.streaming):
            if path in owners:
                raise ValueError(f"{owners[path]} and {name} both claim {path}; let only one of them answer it")
            owners[path] = name
        merged |= own
    return merged


def _example_paths(pattern: str) -> set[str]:
    """Returns one path for each way through a pattern's alternatives and optional groups."""
    paths = expand_groups(_WILDCARD.sub(_ANY, pattern))
    if not all(re.fullmatch(pattern, path) for path in paths):
        raise ValueError(
            f"the route {pattern!r} cannot be checked for conflicts; write it with only text, groups, "
            "and wildcards such as [^/]+ that accept a digit"
        )
    return paths


def expand_groups(pattern: str) -> set[str]:
    if not (group := _INNERMOST_GROUP.search(pattern)):
        return set(pattern.replace("\\", "").split("|"))
    choices = group[1].split("|") + ([""] if group[2] else [])
    return {
        path for choice in choices for path in expand_groups(pattern[: group.start()] + choice + pattern[group.end() :])
    }


def _combined(first_paths: set[str], second_paths: set[str]) -> set[str]:
    """Fills the wildcards of each path from the other, which finds that /a/*/c and /a/b/* both match /a/b/c."""
    return {
        "/".join(
            theirs if own == _ANY else own for own, theirs in zip(first.split("/"), second.split("/"), strict=True)
        )
        for first, second in itertools.product(first_paths, second_paths)
        if first.count("/") == second.count("/")
    }
