"""The flags of `tritonserver` and `tensorflow_model_server` that are not settings of Shoal's.

Each is translated, or ignored with a warning if it only tunes, or refused if ignoring it would change results or
security.
"""

import argparse
import re
import textwrap
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

from shoal_cluster.core.errors import ConfigError

Given: TypeAlias = dict[str, Any]

_FALSE = ("false", "0", "off", "no", "")
_DEFAULT_CACHE_BYTES = 256 * 2**20
_DEFAULT_COLLECTOR = "opentelemetry,url=http://localhost:4318/v1/traces"
_TLS = "use --tls-cert, --tls-key and --tls-client-ca, which cover HTTP and gRPC"
_TOKENS = "use --token-file and --admin-token-file"

_IGNORED = {
    "Shoal sizes its own threads and pools": """
        --http-thread-count --grpc-infer-thread-count --grpc-infer-allocation-pool-size --grpc-max-response-pool-size
        --buffer-manager-thread-count --model-load-thread-count --pinned-memory-pool-byte-size
        --cuda-memory-pool-byte-size --cuda-virtual-address-size --rest_api_num_threads --grpc_max_threads
        --num_load_threads --num_unload_threads --thread_pool_factory_config_file --num_tflite_pools
        --num_tflite_interpreters_per_pool --flush_filesystem_caches --remove_unused_fields_from_bundle_metagraph""",
    "routers share their ports by themselves": "--reuse-http-port --reuse-grpc-port",
    "Shoal keeps its own settings for gRPC connections": """
        --grpc-keepalive-time --grpc-keepalive-timeout --grpc-keepalive-permit-without-calls
        --grpc-http2-max-pings-without-data --grpc-http2-min-recv-ping-interval-without-data
        --grpc-http2-max-ping-strikes --grpc-max-connection-age-grace --grpc-infer-response-compression-level
        --grpc_channel_arguments""",
    "backends are Python packages": "--backend-directory --repoagent-directory --cache-directory",
    "a load that fails is reported, and is not repeated": """
        --model-load-retry-count --max_num_load_retries --load_retry_interval_micros""",
    "use a host policy to choose and share GPUs": """
        --enable-peer-access --min-supported-compute-capability --model-load-gpu-limit
        --per_process_gpu_memory_fraction --skip_initialize_tpu""",
    "the metrics are always the same ones, at /metrics on --metrics-port": """
        --allow-gpu-metrics --allow-cpu-metrics --metrics-interval-ms --metrics-config --monitoring_config_file""",
    "traces go to the collector that --trace-config names": "--trace-file --trace-log-frequency --enable_profiler",
    "there is no such endpoint": """
        --sagemaker-address --sagemaker-port --sagemaker-safe-port-range --sagemaker-thread-count --vertex-ai-port
        --vertex-ai-thread-count --vertex-ai-default-model""",
    "set TF_NUM_INTRA_THREADS and TF_NUM_INTER_THREADS in a model's config": """
        --tensorflow_session_parallelism --tensorflow_intra_op_parallelism --tensorflow_inter_op_parallelism
        --tensorflow_session_config_file""",
    "TensorFlow decides what it compiles": "--xla_cpu_compilation_enabled --xla_gpu_compilation_enabled",
    "each warm-up request is replayed once": "--num_request_iterations_for_warmup",
    "give a model's batching in its config.pbtxt": "--enable_per_model_batching_parameters",
    "a request waits for as long as its client does, and its queue policy allows": "--rest_api_timeout_in_ms",
}
_ALWAYS_ON = (
    "--enable_model_warmup",
    "--enable_grpc_healthcheck_service",
    "--allow_version_labels_for_unavailable_models",
)
# These are accepted when they are turned off.
_REFUSED = {
    _TLS: """--grpc-use-ssl --grpc-use-ssl-mutual --grpc-server-cert --grpc-server-key --grpc-root-cert
        --ssl_config_file --use_alts_credentials""",
    _TOKENS: "--http-restricted-api --grpc-restricted-protocol",
    "give the models distinct names": "--model-namespacing",
    "send requests to the KServe routes on --http-port": "--allow-sagemaker --allow-vertex-ai",
    "use --grpc-address 127.0.0.1 and --grpc-port": "--grpc_socket_path",
    "add the headers in a proxy": "--rest_api_enable_cors_support",
    "use --enable_batching and the parameters in a model's config.pbtxt": "--platform_config_file",
    "serve the SavedModel, or wrap the TFLite file in a model.py": "--prefer_tflite_model",
    "leave it out, as Shoal calls a signature whatever its method name": "--enable_signature_method_name_check",
    "export the model in the precision that you want": "--mixed_precision",
}


def _strict_config(given: Given, value: str) -> Iterator[str]:
    given.setdefault("disable_auto_complete_config", value.lower() not in _FALSE)
    yield from ()


def _connection_age(given: Given, value: str) -> Iterator[str]:
    if not value.isdecimal():
        raise ConfigError(f"--grpc-max-connection-age is {value!r}; write a number of milliseconds")
    given.setdefault("grpc_max_connection_age_secs", min(int(value) / 1e3, 1e6))
    yield from ()


def _backend_config(given: Given, value: str) -> Iterator[str]:
    if match := re.fullmatch(r"(?:\w+,)?default-max-batch-size=(.*)", value):
        given["default_max_batch_size"] = match[1]
    else:
        yield "backends take their settings from each model's config"


def _cache_config(given: Given, value: str) -> Iterator[str]:
    if match := re.fullmatch(r"local,size=(.*)", value):
        given["response_cache_byte_size"] = match[1]
    else:
        given.setdefault("response_cache_byte_size", _DEFAULT_CACHE_BYTES)
        yield "each router has a cache of its own, of --response-cache-byte-size"


def _saved_model_tags(given: Given, value: str) -> Iterator[str]:
    if value != "serve":
        raise ConfigError("--saved_model_tags is not supported; set the parameter TF_GRAPH_TAG in the model's config")
    yield from ()


def _trace_setting(key: str) -> Callable[[Given, str], Iterator[str]]:
    def translate(given: Given, value: str) -> Iterator[str]:
        given.setdefault("trace_config", []).append(f"{key}={value}")
        yield from ()

    return translate


# Each changes the settings, and yields what it could not carry over.
_TRANSLATED: dict[str, Callable[[Given, str], Iterator[str]]] = {
    "--strict-model-config": _strict_config,
    "--grpc-max-connection-age": _connection_age,
    "--backend-config": _backend_config,
    "--cache-config": _cache_config,
    "--saved_model_tags": _saved_model_tags,
    **{f"--trace-{key}": _trace_setting(key) for key in ("level", "rate", "count")},
}
_WHY_IGNORED = {flag: reason for reason, flags in _IGNORED.items() for flag in flags.split()}
_REMEDIES = {flag: remedy for remedy, flags in _REFUSED.items() for flag in flags.split()}


def add_foreign_flags(parser: argparse.ArgumentParser) -> None:
    parser.formatter_class = argparse.RawDescriptionHelpFormatter  # The default would break a flag at its dashes.
    for title, flags in (
        ("that Shoal translates", [*_TRANSLATED, *_ALWAYS_ON]),
        ("that Shoal ignores with a warning", _WHY_IGNORED),
        ("that Shoal refuses", _REMEDIES),
    ):
        listed = textwrap.fill(" ".join(flags), break_on_hyphens=False)
        group = parser.add_argument_group(f"flags of Triton and TensorFlow Serving {title}", listed)
        for flag in flags:
            group.add_argument(flag, dest=flag, action="append", nargs="?", const="true", help=argparse.SUPPRESS)


def translate(options: argparse.Namespace, given: Given) -> list[str]:
    """Adds to the given settings, and returns warnings. Raises ConfigError for a flag that cannot be ignored."""
    warnings, refusals = [], []
    for flag, values in vars(options).items():
        if flag.startswith("--"):
            for value in values or ():
                if flag in _TRANSLATED:
                    warnings += [f"{flag}={value} has no effect: {why}" for why in _TRANSLATED[flag](given, value)]
                elif flag in _WHY_IGNORED:
                    warnings.append(f"{flag} has no effect: {_WHY_IGNORED[flag]}")
                elif flag in _ALWAYS_ON and value.lower() in _FALSE:
                    warnings.append(f"{flag}={value} has no effect: that is always on")
                elif flag in _REMEDIES and value.lower() not in _FALSE:
                    refusals.append(f"{flag} is not supported; {_REMEDIES[flag]}")
    if refusals:
        raise ConfigError("\n".join(refusals))
    return list(dict.fromkeys([*warnings, *_keep_usable_tracing(given)]))


def _keep_usable_tracing(given: Given) -> Iterator[str]:
    """Triton writes traces to a file unless it is told otherwise, and has a default collector."""
    flags = given.get("trace_config", [])
    if "mode=opentelemetry" in flags and not any("url=" in flag for flag in flags):
        flags.append(_DEFAULT_COLLECTOR)
    has_collector = any("url=" in flag for flag in flags)
    for flag in list(flags):
        unknown = flag.startswith(("triton,", "mode=triton", "opentelemetry,bsp_", "level=TENSORS"))
        if unknown or (not has_collector and flag.startswith("level=") and flag != "level=OFF"):
            flags.remove(flag)
            yield f"--trace-config {flag} has no effect: only timestamps are traced, to opentelemetry,url=URL"
