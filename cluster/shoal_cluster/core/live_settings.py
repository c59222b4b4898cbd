"""The settings that can change while the server runs: what is logged, and which requests are traced."""

from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal, TypeVar

import msgspec

from shoal_cluster.core.errors import ConfigError, InvalidRequest, Unsupported

T = TypeVar("T", bound=msgspec.Struct)
_Natural = Annotated[int, msgspec.Meta(ge=0, lt=2**32)]
LogFormat = Literal["default", "ISO8601", "json"]


class LogSettings(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The levels and format of the server's log, under the names of Triton's logging extension."""

    log_info: bool = True
    log_warning: bool = True
    log_error: bool = True
    log_verbose_level: _Natural = 0
    log_format: LogFormat = "default"


class TraceSettings(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The settings that choose which requests are traced, under the names of Triton's trace extension."""

    trace_level: tuple[Literal["OFF", "TIMESTAMPS"]] = ("OFF",)
    trace_rate: _Natural = 1000
    """One request in this many is traced, among those whose caller has made no sampling decision."""
    trace_count: Annotated[int, msgspec.Meta(ge=-1, lt=2**32)] = -1
    log_frequency: _Natural = 0


class TraceConfig(msgspec.Struct):
    """The parsed --trace-config flags: the initial settings, the collector's URL and the resource attributes."""

    initial: TraceSettings
    url: str
    resource: dict[str, str]

    @classmethod
    def parse(cls, flags: Iterable[str]) -> "TraceConfig":
        config, given = cls(TraceSettings(), "", {"service.name": "shoal"}), {}
        for flag in flags:
            key, _, value = flag.removeprefix("opentelemetry,").partition("=")
            if key in ("level", "rate", "count"):
                given[f"trace_{key}"] = value
            elif key == "url" and value.startswith(("http://", "https://")):
                config.url = value
            elif key == "resource" and "=" in value:
                config.resource[value.partition("=")[0]] = value.partition("=")[2]
            elif flag != "mode=opentelemetry":
                raise ConfigError(
                    f"--trace-config={flag}: use opentelemetry,url=http://..., opentelemetry,resource=KEY=VALUE, "
                    "level=, rate= or count="
                )
        try:
            config.initial = _changed(config.initial, {"trace_level": "TIMESTAMPS" if config.url else "OFF"} | given)
            _require_collector(config.initial, config.url)
        except (InvalidRequest, Unsupported) as error:
            raise ConfigError(f"--trace-config: {error}") from None
        return config


class LiveSettings(msgspec.Struct, frozen=True):
    """The log and trace settings that are currently in force."""

    logs: LogSettings = LogSettings()
    traces: TraceSettings = TraceSettings()
    overrides: dict[str, dict[str, Any]] = {}
    """The trace settings that individual models override, by model name."""
    trace_changes: int = 0
    """The number of changes to the trace settings so far. Each change restarts `trace_count`."""

    def traces_of(self, model: str) -> TraceSettings:
        return _changed(self.traces, self.overrides[model]) if model in self.overrides else self.traces

    def with_logs(self, changes: Mapping[str, Any]) -> "LiveSettings":
        return msgspec.structs.replace(self, logs=_changed(self.logs, changes))

    def with_traces(self, model: str, changes: Mapping[str, Any], config: TraceConfig) -> "LiveSettings":
        """Returns a copy with changed trace settings for a model, or for the server if `model` is empty.

        A value of None resets a model's setting to the server's, and the server's to its value at startup.
        """
        if model:
            own = {key: v for key, v in {**self.overrides.get(model, {}), **changes}.items() if v is not None}
            live_settings = msgspec.structs.replace(self, overrides={**self.overrides, model: own})
        else:
            values = {key: getattr(config.initial, key, None) if v is None else v for key, v in changes.items()}
            live_settings = msgspec.structs.replace(self, traces=_changed(self.traces, values))
        _require_collector(live_settings.traces_of(model), config.url)
        return msgspec.structs.replace(live_settings, trace_changes=self.trace_changes + 1)


def _changed(settings: T, changes: Mapping[str, Any]) -> T:
    if fixed := sorted(changes.keys() & {"log_file", "trace_file", "trace_mode"}):
        raise Unsupported(f"{fixed[0]} cannot be changed")
    values = msgspec.structs.asdict(settings) | dict(changes)
    if isinstance(level := values.get("trace_level"), str):
        values["trace_level"] = [level]
    try:
        return msgspec.convert(values, type(settings), strict=False)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise InvalidRequest(f"{error}; the settings are {', '.join(settings.__struct_fields__)}") from None


def _require_collector(traces: TraceSettings, url: str) -> None:
    if traces.trace_level != ("OFF",) and not url:
        raise Unsupported("traces have nowhere to go; start the server with --trace-config opentelemetry,url=URL")
