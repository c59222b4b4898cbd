"""The one settings type behind the flags of `shoal serve` and the `args` of a Serve config."""

import enum
import os
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, get_args

import msgspec
from msgspec import Meta

from shoal_cluster.core.errors import ConfigError
from shoal_cluster.core.header_filter import HeaderFilter
from shoal_cluster.core.host_policy import HostPolicy, make_policy
from shoal_cluster.core.live_settings import LiveSettings, LogFormat, LogSettings, TraceConfig

_MIB = 2**20
JOURNAL_BYTES = 8192 * _MIB
Precision = Literal["fp32", "bf16", "int8"]
_Port = Annotated[int, Meta(ge=0, le=65535)]
_Count = Annotated[int, Meta(ge=1)]
_Seconds = Annotated[float, Meta(gt=0, le=1e9)]
_Period = Annotated[float, Meta(ge=0, le=1e9)]


class Trait(enum.Enum):
    """What a setting's declaration can say of it. A change to any setting replaces the routers."""

    READ_AT_START = enum.auto()
    """Instances and the journal read it once, so a change replaces them too."""
    PATH = enum.auto()
    """It is made absolute, as actors run in other folders."""


def _about(text: str, *traits: Trait) -> Meta:
    return Meta(description=text, extra={"traits": traits})


class Settings(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The settings of one server. Each field that has a description is also a flag of `shoal serve`."""

    name: Annotated[str, Meta(pattern=r"^[\w.-]{1,64}$"), _about("tells several servers on one Ray cluster apart")] = (
        "shoal"
    )

    id: Annotated[str, _about("the name in the server's metadata")] = "shoal"

    model_repository: Annotated[list[str], _about("a folder or a URL such as s3://bucket/models")] = []
    model: Annotated[
        list[str], _about("ORG/NAME on the Hugging Face hub, a folder with such a model, or a .gguf file")
    ] = []
    model_instances: Annotated[_Count, _about("how many instances each --model gets")] = 1
    model_precision: Annotated[Precision, _about("in which each --model that is an encoder computes")] = "fp32"
    model_control_mode: Annotated[
        Literal["none", "poll", "explicit"], _about("load everything once, follow changes, or load on request")
    ] = "none"
    load_model: Annotated[list[str], _about("in explicit mode, a model to load at start, or * for all")] = []
    repository_poll_secs: Annotated[_Seconds, _about("in poll mode, the time between scans")] = 15
    model_config_name: Annotated[str, _about("prefer configs/NAME.pbtxt to a model's config.pbtxt")] = ""
    disable_auto_complete_config: Annotated[bool, _about("take nothing of a config from model files")] = False
    default_max_batch_size: Annotated[_Count, _about("for ONNX models whose config gives none")] = 4
    exit_on_error: Annotated[bool, _about("a model that fails to load stops the start-up")] = True
    strict_readiness: Annotated[bool, _about("the server is ready only while every model is")] = True
    cache_dir: Annotated[str, _about("where each node keeps its copies of models", Trait.READ_AT_START)] = (
        "~/.cache/shoal"
    )
    cache_bytes: Annotated[_Count, _about("unused copies are deleted beyond this size", Trait.READ_AT_START)] = (
        20 * 1024 * _MIB
    )
    rollback_bytes: Annotated[int, Meta(ge=0), _about("a version up to this size is copied whole, for a rollback")] = (
        1024 * _MIB
    )
    install_requirements: Annotated[
        bool, _about("give Python models the packages in their requirements.txt", Trait.READ_AT_START)
    ] = False

    model_name: Annotated[str, _about("the name of the model at --model-base-path")] = "default"
    model_base_path: Annotated[str, _about("one model's folder, as TensorFlow Serving takes it", Trait.PATH)] = ""
    model_config_file: Annotated[str, _about("TensorFlow Serving's list of models", Trait.PATH)] = ""
    model_config_file_poll_wait_seconds: Annotated[_Period, _about("between reads of that file; 0 reads it once")] = 0
    file_system_poll_wait_seconds: Annotated[_Period, _about("between scans of those models; 0 scans once")] = 1
    enable_batching: Annotated[bool, _about("batch SavedModels that have no config.pbtxt")] = False
    batching_parameters_file: Annotated[
        str, _about("TensorFlow Serving's settings for --enable-batching", Trait.PATH)
    ] = ""
    enable_serialization_as_tensor_content: Annotated[bool, _about("Predict answers with raw bytes")] = False
    allow_graph_sessions: Annotated[bool, _about("run clients' TensorFlow graphs, which can read any file")] = False
    max_graph_sessions: Annotated[_Count, _about("open graph sessions, each of which is a process")] = 8

    host_policies: dict[str, HostPolicy] = {}
    sleep_after_secs: Annotated[
        _Period, _about("lets every model sleep once it has been idle for this long, or to make room; 0 is off")
    ] = 0
    model_memory_bytes: Annotated[
        int, Meta(ge=0), _about("for the models of each node; 0 takes most of the node's own limit")
    ] = 0
    max_wakes: Annotated[_Count, _about("sleeping models that start at once on one node")] = 4
    placement_timeout_secs: Annotated[_Seconds, _about("how long a load waits for a node that fits")] = 600
    load_timeout_secs: Annotated[_Seconds, _about("how long an instance may take to fetch and load its model")] = 3600
    max_execution_secs: Annotated[
        _Seconds, _about("an instance that takes longer on a batch is killed", Trait.READ_AT_START)
    ] = 600
    instance_wait_secs: Annotated[
        _Seconds, _about("how long requests wait while a model has no instance", Trait.READ_AT_START)
    ] = 30
    response_cache_byte_size: Annotated[
        int, Meta(ge=0), _about("for the models that enable response_cache, at each router; 0 turns it off")
    ] = 0
    rate_limit: Annotated[
        Literal["off", "execution_count"], _about("obey the instance groups' rate_limiter", Trait.READ_AT_START)
    ] = "off"
    rate_limit_resource: Annotated[
        list[str], _about("NAME:COUNT[:DEVICE], how much of a resource there is", Trait.READ_AT_START)
    ] = []
    local_link: Annotated[
        Literal["socket", "ray"], _about("what carries batches between processes of one node", Trait.READ_AT_START)
    ] = "socket"
    node_link: Annotated[
        Literal["socket", "ray"], _about("what carries batches between nodes; ray opens no port", Trait.READ_AT_START)
    ] = "socket"
    link_ports: Annotated[
        str, _about("LOW-HIGH, the ports on which instances listen; any free ones by default", Trait.READ_AT_START)
    ] = ""

    journal: Annotated[
        list[str],
        _about(
            "a file or a redis:// URL where sequences and retries outlive the server; several share the models",
            Trait.READ_AT_START,
        ),
    ] = []
    journal_bytes: Annotated[
        _Count, _about("for the checkpoints and logged steps of all open sequences", Trait.READ_AT_START)
    ] = JOURNAL_BYTES
    journal_forget_secs: Annotated[
        _Seconds, _about("how long the journal keeps what a removed model left", Trait.READ_AT_START)
    ] = 86_400
    retry_window_secs: Annotated[_Seconds, _about("how long a request_id is remembered", Trait.READ_AT_START)] = 60
    retry_bytes: Annotated[
        _Count, _about("for the request_ids and stored replies of one model", Trait.READ_AT_START)
    ] = 256 * _MIB
    session_idle_secs: Annotated[
        _Seconds, _about("a session that is unused for this long expires", Trait.READ_AT_START)
    ] = 600
    max_sessions: Annotated[_Count, _about("open sessions of one model", Trait.READ_AT_START)] = 10_000

    routers: Annotated[_Count, _about("routers in the cluster, or their least number if there is one on each node")] = 1
    router_placement: Annotated[
        Literal["here", "spread", "apart", "each"],
        _about("on the deploying node, over all nodes, at most one on a node, or one on each node as they come and go"),
    ] = "here"
    router_label: Annotated[list[str], _about("KEY=VALUE, a label that the routers' nodes must have")] = []
    allow_http: Annotated[bool, _about("serve HTTP")] = True
    http_address: Annotated[str, _about("the address to listen on")] = "127.0.0.1"
    http_port: Annotated[_Port, _about("0 picks a free port for each router")] = 8000
    http_max_input_size: Annotated[_Count, _about("the largest body, after decompression")] = 64 * _MIB
    http_header_forward_pattern: Annotated[str, _about("headers that match it become parameters of the request")] = ""
    cors_origin: Annotated[
        list[str], _about("such as https://app.example.com, whose web pages may call inference; * allows every page")
    ] = []
    allow_grpc: Annotated[bool, _about("serve gRPC")] = True
    grpc_address: Annotated[str, _about("the address to listen on")] = "127.0.0.1"
    grpc_port: Annotated[_Port, _about("0 picks a free port for each router")] = 8001
    grpc_max_input_size: Annotated[_Count, Meta(lt=2**31), _about("the largest message")] = 256 * _MIB
    grpc_header_forward_pattern: Annotated[str, _about("metadata that matches it becomes parameters")] = ""
    grpc_max_connection_age_secs: Annotated[
        float,
        Meta(ge=0, le=1e6),
        _about("clients are asked to reconnect this often, which spreads them over new routers"),
    ] = 0
    allow_metrics: Annotated[bool, _about("serve Prometheus metrics")] = True
    metrics_address: Annotated[str, _about("the address to listen on")] = "127.0.0.1"
    metrics_port: Annotated[_Port, _about("0 picks a free port for each router")] = 8002
    trace_config: Annotated[
        list[str], _about("opentelemetry,url=URL turns tracing on; also level=, rate=, count=")
    ] = []
    log_format: Annotated[LogFormat, _about("ISO8601 adds the time to each line")] = "default"
    log_verbose: Annotated[int, Meta(ge=0, le=9), _about("above 0, models' verbose messages are logged")] = 0
    log_info: Annotated[bool, _about("log what the server does")] = True
    log_warning: Annotated[bool, _about("log warnings")] = True
    log_error: Annotated[bool, _about("log errors")] = True

    tls_cert: Annotated[str, _about("a PEM certificate chain, which turns TLS on for HTTP and gRPC", Trait.PATH)] = ""
    tls_key: Annotated[str, _about("its key, unless that is in the same file", Trait.PATH)] = ""
    tls_client_ca: Annotated[str, _about("clients must show a certificate that this authority signed", Trait.PATH)] = ""
    token_file: Annotated[str, _about("bearer tokens, one a line; or set SHOAL_TOKEN")] = ""
    admin_token_file: Annotated[str, _about("tokens that may also manage the server; or set SHOAL_ADMIN_TOKEN")] = ""
    tenant_file: Annotated[str, _about("YAML that gives each tenant its tokens, its weight and its limits")] = ""
    allow_file_upload: Annotated[bool, _about("let a load request bring the model's files, and so any code")] = False

    max_connections: Annotated[_Count, _about("open connections on each of a router's ports")] = 10_000
    max_streams: Annotated[_Count, _about("open gRPC streams of one router")] = 10_000
    receive_timeout_secs: Annotated[_Seconds, _about("how long a client may take to send one request")] = 60
    allow_client_shm: Annotated[bool, _about("let clients on a router's machine pass tensors in shared memory")] = False
    max_queue_bytes: Annotated[_Count, _about("waiting requests of one model at one router")] = 512 * _MIB
    max_reply_bytes: Annotated[_Count, _about("replies that the clients of one router have yet to read")] = 512 * _MIB
    max_stream_bytes: Annotated[_Count, _about("held for all the PredictStreamed calls of one router")] = 1024 * _MIB
    stream_idle_secs: Annotated[_Seconds, _about("a PredictStreamed call that is silent for this long ends")] = 60
    ready_delay_secs: Annotated[_Period, _about("how long a new router listens before Serve counts it as started")] = 0
    drain_delay_secs: Annotated[
        float, Meta(ge=0), _about("how long a stopping router is unready before it closes its ports")
    ] = 0
    exit_timeout_secs: Annotated[_Period, _about("how long accepted requests get to finish at exit")] = 30

    @classmethod
    def from_mapping(cls, values: Mapping[str, Any]) -> "Settings":
        """Checks settings as people write them. Names may have dashes, and one string may stand for a list."""
        fields = {key.replace("-", "_"): value for key, value in values.items()}
        for key in (field.name for field in msgspec.structs.fields(cls) if field.default_factory is list):
            if isinstance(fields.get(key), str | os.PathLike):
                fields[key] = [os.fspath(fields[key])]
        if isinstance(places := fields.get("journal"), list | tuple):
            fields["journal"] = [os.fspath(p) if isinstance(p, os.PathLike) else p for p in places if p != ""]
        fields = {key: os.fspath(value) if isinstance(value, os.PathLike) else value for key, value in fields.items()}
        if isinstance(policies := fields.get("host_policies"), Mapping):
            fields["host_policies"] = {
                name: make_policy(name, policy) if isinstance(policy, dict) else policy
                for name, policy in policies.items()
            }
        try:
            settings = msgspec.convert(fields, cls, strict=False)
        except msgspec.ValidationError as error:
            raise ConfigError(f"settings: {error}; `shoal serve --help` lists them") from None
        if settings.load_model and settings.model_control_mode != "explicit":
            raise ConfigError("--load-model needs --model-control-mode=explicit")
        if settings.batching_parameters_file and not settings.enable_batching:
            raise ConfigError("--batching-parameters-file needs --enable-batching")
        if not settings.tls_cert and (settings.tls_key or settings.tls_client_ca):
            raise ConfigError("--tls-key and --tls-client-ca need --tls-cert")
        settings._check_journal()
        if settings.router_label_selector() and settings.router_placement == "here":
            raise ConfigError("--router-label needs --router-placement=each, apart or spread")
        for origin in settings.cors_origin:
            if not re.fullmatch(r"\*|[a-z][a-z+.-]*://[\w.:\[\]-]+/?", origin, re.ASCII | re.IGNORECASE):
                raise ConfigError(f"--cors-origin is {origin!r}; write SCHEME://HOST or SCHEME://HOST:PORT, or *")
        settings.live_settings()
        settings.link_port_range()
        settings.rate_limit_counts()
        for pattern in (settings.http_header_forward_pattern, settings.grpc_header_forward_pattern):
            HeaderFilter.of(pattern)
        return settings

    @classmethod
    def having(cls, trait: Trait) -> list[str]:
        """Returns the names of the settings that are declared with a trait."""
        notes = ((field.name, note) for field in msgspec.structs.fields(cls) for note in get_args(field.type))
        return [name for name, note in notes if isinstance(note, Meta) and note.extra and trait in note.extra["traits"]]

    @property
    def journal_is_url(self) -> bool:
        return any("://" in place for place in self.journal)

    def _check_journal(self) -> None:
        schemes = [place.partition("://")[0] for place in self.journal if "://" in place]
        if unknown := [scheme for scheme in schemes if not re.fullmatch(r"(redis|valkey)s?(\+sentinel)?", scheme)]:
            raise ConfigError(
                f"--journal cannot be a {unknown[0]}:// URL; "
                "give a file's path, or a redis://, rediss:// or redis+sentinel:// URL"
            )
        if 0 < len(schemes) < len(self.journal):
            raise ConfigError("--journal has both files and URLs; give places of one kind")
        if len(set(self.journal)) < len(self.journal):
            raise ConfigError("--journal has the same place twice")

    def listeners(self) -> list[tuple[str, str, int]]:
        """Returns the protocol, address and port of each listener that is turned on."""
        protocols = [protocol for protocol in ("http", "grpc", "metrics") if getattr(self, f"allow_{protocol}")]
        return [(name, getattr(self, f"{name}_address"), getattr(self, f"{name}_port")) for name in protocols]

    def router_label_selector(self) -> dict[str, str]:
        pairs = [[part.strip() for part in label.split("=")] for label in self.router_label]
        if not all(len(pair) == 2 and all(pair) for pair in pairs):
            raise ConfigError(f"--router-label is {self.router_label}; write each as KEY=VALUE, such as pool=cpu")
        return dict(pairs)

    def link_port_range(self) -> range:
        """Returns the ports that --link-ports allows. Port 0 stands for any free port."""
        if not self.link_ports.strip():
            return range(1)
        match = re.fullmatch(r"([0-9]{1,5})\s*-\s*([0-9]{1,5})", self.link_ports.strip())
        if not match or not 0 < int(match[1]) <= int(match[2]) < 2**16:
            raise ConfigError(f"--link-ports is {self.link_ports!r}; write a range of ports, such as 20000-20999")
        return range(int(match[1]), int(match[2]) + 1)

    def rate_limit_counts(self) -> dict[tuple[str, int | None], int]:
        """Returns the count of each resource by its name in lower case and by its GPU, or None for any other."""
        counts = {}
        for text in self.rate_limit_resource:
            if not (match := re.fullmatch(r"([^:]+):([0-9]{1,9})(?::([0-9]{1,9}))?", text.strip())):
                raise ConfigError(f"--rate-limit-resource is {text!r}; write NAME:COUNT or NAME:COUNT:DEVICE")
            counts[match[1].lower(), int(match[3]) if match[3] else None] = int(match[2])
        return counts

    def live_settings(self) -> LiveSettings:
        logs = LogSettings(self.log_info, self.log_warning, self.log_error, self.log_verbose, self.log_format)
        return LiveSettings(logs, TraceConfig.parse(self.trace_config).initial)
