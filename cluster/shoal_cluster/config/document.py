"""Parses config text, and reports problems with the file and line that caused them."""

import contextlib
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import msgspec
from google.protobuf import json_format, text_format
from google.protobuf.message import Message

from shoal_cluster.core.errors import ConfigError, ModelError
from shoal_protos.model_config_pb2 import ModelConfig

M = TypeVar("M", bound=Message)
FieldPath: TypeAlias = tuple[str | int, ...]

_TOKEN = re.compile(r"""#.*|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'|[\w.+-]+|\S""")


@dataclass(frozen=True)
class Problem:
    """An error or a warning about one field of a config."""

    path: FieldPath
    """The path to the field, such as ("input", 1, "dims")."""
    message: str


class Document(msgspec.Struct, frozen=True):
    """The text of a config, with the model and the file that it belongs to."""

    model: str
    origin: str
    text: str = ""
    is_json: bool = False

    @classmethod
    def from_file(cls, model: str, origin: str, data: bytes) -> "Document":
        try:
            return cls(model, origin, io.TextIOWrapper(io.BytesIO(data), "utf-8-sig").read())
        except UnicodeDecodeError as error:
            line = data.count(b"\n", 0, error.start) + 1
            raise ConfigError(cls(model, origin)._at(line, "not UTF-8; save it as UTF-8")) from None

    def parse(self) -> ModelConfig:
        return self.parse_into(ModelConfig())

    def parse_into(self, config: M) -> M:
        try:
            if self.is_json:
                json_format.Parse(self.text, config)
            else:
                text_format.Parse(self.text, config)
        except (text_format.ParseError, json_format.ParseError) as error:
            line = error.GetLine() if isinstance(error, text_format.ParseError) else None
            reason = re.sub(r"^\d+:\d+ : |shoal\.(config|serving)\.", "", str(error)).rstrip(".")
            remedy = "check the spelling, and the quotes and brackets up to there"
            raise ConfigError(self._at(line, f"{reason}; {remedy}")) from None
        return config

    def describe(self, problem: Problem) -> str:
        return self._at(self._line_of(problem.path), problem.message)

    def refuse(self, problems: list[Problem]) -> None:
        if problems:
            raise ConfigError("\n".join(map(self.describe, problems)))

    @contextlib.contextmanager
    def blamed(self) -> Iterator[None]:
        """Names the model and this file in what a backend raises."""
        try:
            yield
        except (ConfigError, ModelError) as error:
            raise ConfigError(self._at(None, str(error))) from None

    def _at(self, line: int | None, message: str) -> str:
        subject = f"model {self.model!r}: " if self.model else ""
        return f"{subject}{self.origin}{f':{line}' if line else ''}: {message}"

    def _line_of(self, path: FieldPath) -> int | None:
        """Returns the line of the field or, if it was not written, of the nearest enclosing block."""
        lines = {} if self.is_json else _field_lines(self.text)
        if path == ("backend",) and path not in lines:  # The backend was derived from the platform.
            path = ("platform",)
        wanted: list[str | int] = []
        for part, following in zip(path, (*path[1:], ""), strict=False):
            wanted += [part, 0] if isinstance(part, str) and isinstance(following, str) else [part]
        while wanted and tuple(wanted) not in lines:
            wanted.pop()
        return lines.get(tuple(wanted))


def _field_lines(text: str) -> dict[FieldPath, int]:
    """Returns the first line of each field. In a path, every block's name is followed by its index."""
    lines: dict[FieldPath, int] = {}
    path: FieldPath = ()
    name = ""
    for number, line in enumerate(text.split("\n"), 1):
        for token in _TOKEN.findall(line):
            if token in "{<":
                index = next(i for i in range(len(lines) + 1) if (*path, name, i) not in lines)
                path = (*path, name, index)
                lines[path] = number
            elif token in "}>":
                path, name = path[:-2], str(path[-2])
            elif token.isidentifier():
                name = token
                lines.setdefault((*path, name), number)
            elif name == "key" and token[0] in "\"'":
                lines[(*path[:-1], 0, token[1:-1])] = number
    return lines


def config_to_json(config: ModelConfig) -> dict[str, Any]:
    """Returns a config with the defaults that Triton adds. They are not stored, as they would change its digest."""
    filled = ModelConfig.FromString(config.SerializeToString())
    if not config.HasField("ensemble_scheduling"):
        for pinning in ("input_pinned_memory", "output_pinned_memory"):
            if not filled.optimization.HasField(pinning):
                getattr(filled.optimization, pinning).enable = True
    return to_json(filled)


def to_json(message: Message) -> dict[str, Any]:
    """Returns a message as Triton writes it. Protobuf's own JSON would turn 64-bit integers into strings."""
    result: dict[str, Any] = {}
    for field in message.DESCRIPTOR.fields:
        value = getattr(message, field.name)
        if field.message_type and field.message_type.GetOptions().map_entry:
            item = field.message_type.fields_by_name["value"]
            result[field.name] = {str(key): _json_value(item, value[key]) for key in sorted(value)}
        elif field.is_repeated:
            result[field.name] = [_json_value(field, item) for item in value]
        elif not field.has_presence or message.HasField(field.name):
            result[field.name] = _json_value(field, value)
    return result


def _json_value(field: Any, value: Any) -> Any:
    if field.message_type:
        return to_json(value)
    if field.enum_type and value in field.enum_type.values_by_number:
        return field.enum_type.values_by_number[value].name
    return value
