# What has been released, and so must keep working. Add to it when you add to the product, and never remove.

# Each name of `shoal`, with its arguments. An empty value is an attribute, or a class that only Shoal makes.
python:
  connect: "address=None, *, name='shoal', retry_for_s=20, token='', tls=False, tls_ca='', tls_cert='', tls_key=''"
  serve: "model_repository=(), **settings"
  parse_example: "serialized"
  Server.infer: "self, model, inputs, *, version=None, **options"
  Server.infer_async: "self, model, inputs, *, version=None, **options"
  Server.predict: "self, model, inputs, *, version=None, signature='', outputs=()"
  Server.map: "self, model, rows, *, version=None, priority=2147483647, outputs=(), return_errors=False, wait_s=600,
    progress=True"
  Server.map_dataset: "self, model, dataset, *, inputs=None, version=None, priority=2147483647, outputs=(),
    error_column='', wait_s=600"
  Server.create_request: "self, model, version=None, **options"
  Server.create_session: "self, model, version=None"
  Server.load: "self, model, *, name='', inputs=None, outputs=None, max_batch_size=64, config=''"
  Server.unload: "self, model"
  Server.set_traffic: "self, model, weights"
  Server.rollback: "self, model"
  Server.status: "self"
  Server.close: "self"
  Server.__enter__: "self"
  Request.add_input: "self, name, data, *, dims=None, policy=None"
  Request.remove_input: "self, name"
  Request.remove_all_inputs: "self"
  Request.infer: "self"
  Request.infer_async: "self"
  Request.inputs:
  Response.__getitem__: "self, output"
  ResponseFuture.result: "self, timeout=None"
  ResponseFuture.done: "self"
  ResponseFuture.cancel: "self"
  ResponseFuture.__await__: "self"
  ResponseFuture.__iter__: "self"
  ResponseFuture.__aiter__: "self"
  SequenceFlags.NONE:
  SequenceFlags.START:
  SequenceFlags.END:
  Session.make_callable: "self, feed, fetch"
  Session.close: "self"
  Session.__enter__: "self"
  Callable.__call__: "self, *feeds, request_id=None, timeout_s=0"
  Callable.call_async: "self, *feeds, request_id=None, timeout_s=0"
  Callable.release: "self"
  Model.signatures:
  Model.load: "self, context"
  Model.infer: "self, inputs"
  Model.refuse: "self, row, message"
  Model.unload: "self"
  Model.sequence_ended: "self, sequence_id, reason"
  Model.snapshot: "self, sequence_id"
  Model.restore: "self, sequence_id, snapshot"
  IterativeModel.join: "self, stream"
  IterativeModel.step: "self, streams"
  IterativeModel.leave: "self, stream"
  Stream.inputs:
  Stream.is_cancelled:
  Stream.send: "self, outputs, *, final=False"
  Stream.finish: "self"
  Stream.refuse: "self, message"
  BackendModel.__init__: "self, path, context"
  BackendModel.inputs:
  BackendModel.outputs:
  BackendModel.infer: "self, inputs"
  BackendModel.is_ready: "self"
  BackendModel.unload: "self"
  ModelContext.whole_number: "self, parameter"
  Signature.classify: "examples, *, classes=None, scores=None"
  Signature.regress: "examples, value"
  ShoalError.buffers:
  ShoalError.retryable:
  ShoalError.applied:
  ShoalError.retry_after_s:
  LOWEST_PRIORITY:
  Applied.NO:
  Applied.YES:
  Applied.UNKNOWN:
  OutcomeUnknown.request_id:

fields:
  BackendRegistration: [name, implementation, files, parameters, package]
  TensorMetadata: [datatype, shape]
  ModelContext: [name, version, directory, parameters, instance, kind, device_id, threads]
  Request: [model, version, id, request_id, correlation_id, flags, priority, timeout_s, parameters, outputs, allocator,
    trace]
  Response: [model, version, id, outputs, parameters, buffers, trace, final]
  Trace: [model, version, node, instance, batch_size, queued, batched, transferred, compute_started, compute_ended,
    finished, children]

# With the number of each one's gRPC status.
errors: {ShoalError: 2, Cancelled: 1, InvalidRequest: 3, ConfigError: 3, DeadlineExceeded: 4, NotFound: 5,
  AlreadyExists: 6, Forbidden: 7, TooLarge: 8, FailedPrecondition: 9, Aborted: 10, Unsupported: 12, ModelError: 13,
  Unavailable: 14, Unauthenticated: 16, OutcomeUnknown: 2, OverLimit: 8}

# The `args` of shoal.app:build and the keywords of shoal.serve, with their defaults.
# With dashes, each but `host_policies` is also a flag of `shoal serve`.
settings: {name: shoal, model_repository: [], model_control_mode: none, load_model: [], repository_poll_secs: 15,
  model_config_name: '', disable_auto_complete_config: false, default_max_batch_size: 4, exit_on_error: true,
  strict_readiness: true, cache_dir: ~/.cache/shoal, cache_bytes: 21474836480, model_name: default,
  model_base_path: '', model_config_file: '', model_config_file_poll_wait_seconds: 0,
  file_system_poll_wait_seconds: 1, enable_batching: false, batching_parameters_file: '',
  enable_serialization_as_tensor_content: false, allow_graph_sessions: false, max_graph_sessions: 8,
  host_policies: {}, placement_timeout_secs: 600, max_execution_secs: 600, instance_wait_secs: 30, local_link: socket,
  node_link: socket, link_ports: '', journal: [], sleep_after_secs: 0, model_memory_bytes: 0, max_wakes: 4,
  journal_bytes: 8589934592, journal_forget_secs: 86400,
  retry_window_secs: 60, retry_bytes: 268435456, session_idle_secs: 600, max_sessions: 10000, routers: 1,
  router_placement: here, router_label: [], ready_delay_secs: 0,
  allow_http: true, http_address: 127.0.0.1, http_port: 8000, http_max_input_size: 67108864,
  cors_origin: [], model_instances: 1, model_precision: fp32,
  allow_grpc: true, grpc_address: 127.0.0.1, grpc_port: 8001, grpc_max_input_size: 268435456,
  grpc_max_connection_age_secs: 0, allow_metrics: true, metrics_address: 127.0.0.1,
  metrics_port: 8002, trace_config: [], log_format: default, log_verbose: 0, tls_cert: '', tls_key: '',
  tls_client_ca: '', token_file: '', admin_token_file: '', allow_file_upload: false, max_connections: 10000,
  max_streams: 10000, receive_timeout_secs: 60, allow_client_shm: false, max_queue_bytes: 536870912,
  max_stream_bytes: 1073741824, stream_idle_secs: 60, drain_delay_secs: 0, exit_timeout_secs: 30,
  load_timeout_secs: 3600, max_reply_bytes: 536870912, id: shoal, response_cache_byte_size: 0, rate_limit: 'off',
  rate_limit_resource: [], http_header_forward_pattern: '', grpc_header_forward_pattern: '', log_info: true,
  model: [], rollback_bytes: 1073741824, install_requirements: false, tenant_file: '',
  log_warning: true, log_error: true}

choices:
  model_precision: [fp32, bf16, int8]
  model_control_mode: [none, poll, explicit]
  local_link: [socket, ray]
  node_link: [socket, ray]
  router_placement: [here, spread, apart, each]
  log_format: [default, ISO8601, json]

# The flags that are not settings.
commands:
  serve: [--address, --model-store, --port, --rest_api_port, --host-policy, --host-policy-file, --model_name,
    --model_base_path, --model_config_file, --model_config_file_poll_wait_seconds, --file_system_poll_wait_seconds,
    --enable_batching, --batching_parameters_file, --enable_serialization_as_tensor_content, --log-file]
  check: []
  status: [--url, --token-file, --tls-ca, --tls-cert, --tls-key, --json]
  load: [--url, --token-file, --tls-ca, --tls-cert, --tls-key, --config]
  unload: [--url, --token-file, --tls-ca, --tls-cert, --tls-key]
  traffic: [--url, --token-file, --tls-ca, --tls-cert, --tls-key]
  rollback: [--url, --token-file, --tls-ca, --tls-cert, --tls-key]
  stop: [--url, --token-file, --tls-ca, --tls-cert, --tls-key]
  bench: [--url, --token-file, --tls-ca, --tls-cert, --tls-key, --concurrency, --seconds, --batch-size, --shape]

host_policy: {numa-node: 0, cpu-cores: 0-1, labels: {a: b}, accelerator-type: L4, resources: {a: 1}, cpus: 1, gpus: 1,
  memory: 1GiB}

# The `shoal.` parameters of a config, with their defaults.
parameters: {priority_aging_ms: null, check_outputs: true, max_execution_secs: null, max_consecutive_failures: 10,
  max_open_streams: 4096, max_priority_wait_ms: 50,
  min_instances: null, max_instances: null, target_queue_ms: 100, scale_down_delay_secs: 60, runtime_env: {},
  pad_inputs: {}, trim_outputs: [], pad_buckets: [16, 32, 64, 128, 256, 512],
  default_priority_level: 100, max_backlog: 10000, recovery: null, max_replay_bytes: 67108864, traffic: {},
  rollout_secs: null, rollout_max_latency_ms: null}

routes:
  GET:
    - /
    - /ui
    - /ui/page.js
    - /ui/page.css
    - /-/healthz
    - /shoal/status
    - /openapi.json
    - /v2
    - /v2/health/live
    - /v2/health/ready
    - /v2/models/stats
    - /v2/models/m
    - /v2/models/m/ready
    - /v2/models/m/config
    - /v2/models/m/stats
    - /v2/models/m/trace/setting
    - /v2/models/m/versions/1
    - /v2/models/m/versions/1/ready
    - /v2/models/m/versions/1/config
    - /v2/models/m/versions/1/stats
    - /v2/trace/setting
    - /v2/logging
    - /v2/systemsharedmemory/status
    - /v2/systemsharedmemory/region/r/status
    - /v2/cudasharedmemory/status
    - /v1/models
    - /v1/models/m
    - /v1/models/m/versions/1
    - /v1/models/m/labels/l
    - /v1/models/m/metadata
    - /v1/models/m/versions/1/metadata
    - /v1/models/m/labels/l/metadata
  POST:
    - /shoal/stop
    - /shoal/models/m/traffic
    - /shoal/models/m/rollback
    - /v2/models/m/infer
    - /v2/models/m/generate
    - /v2/models/m/generate_stream
    - /v2/models/m/trace/setting
    - /v2/models/m/versions/1/infer
    - /v2/models/m/versions/1/generate
    - /v2/models/m/versions/1/generate_stream
    - /v2/repository/index
    - /v2/repository/models/m/load
    - /v2/repository/models/m/unload
    - /v2/trace/setting
    - /v2/logging
    - /v2/systemsharedmemory/unregister
    - /v2/systemsharedmemory/region/r/register
    - /v2/systemsharedmemory/region/r/unregister
    - /v2/cudasharedmemory/unregister
    - /v1/embeddings
    - /v1/audio/transcriptions
    - /v1/completions
    - /v1/chat/completions
    - /v1/rerank
    - /v2/rerank
    - /v1/models/m:predict
    - /v1/models/m:classify
    - /v1/models/m:regress
    - /v1/models/m/versions/1:predict
    - /v1/models/m/labels/l:predict

rpcs:
  inference.GRPCInferenceService: [ServerLive, ServerReady, ServerMetadata, ModelReady, ModelMetadata, ModelConfig,
    ModelStatistics, ModelInfer, ModelStreamInfer, RepositoryIndex, RepositoryModelLoad, RepositoryModelUnload,
    SystemSharedMemoryStatus, SystemSharedMemoryRegister, SystemSharedMemoryUnregister, CudaSharedMemoryStatus,
    CudaSharedMemoryUnregister, TraceSetting, LogSettings]
  tensorflow.serving.PredictionService: [Predict, PredictStreamed, Classify, Regress, MultiInference, GetModelMetadata]
  tensorflow.serving.ModelService: [GetModelStatus, HandleReloadConfigRequest]
  tensorflow.MasterService: [CreateSession, ExtendSession, CloseSession, RunStep, ListDevices, MakeCallable,
    RunCallable, ReleaseCallable]
  grpc.health.v1.Health: [Check, Watch]
  grpc.reflection.v1.ServerReflection: [ServerReflectionInfo]
  grpc.reflection.v1alpha.ServerReflection: [ServerReflectionInfo]
  shoal.Operations: [Status, Capacity, Traffic, Rollback]

metrics: [nv_inference_request_success, nv_inference_request_failure, nv_inference_count, nv_inference_exec_count,
  nv_inference_request_duration_us, nv_inference_queue_duration_us, nv_inference_compute_input_duration_us,
  nv_inference_compute_infer_duration_us, nv_inference_compute_output_duration_us, nv_inference_pending_request_count,
  nv_model_load_duration_secs, nv_cpu_utilization, nv_cpu_memory_total_bytes, nv_cpu_memory_used_bytes,
  shoal_request_duration_seconds, shoal_batch_size, shoal_queue_depth, shoal_open_sequences, shoal_ready_instances,
  shoal_instance_restarts_total, shoal_replayed_retries_total, shoal_failovers_total, shoal_moved_sequences_total,
  shoal_controller_up, shoal_journal_up, shoal_journal_bytes, nv_cache_num_hits_per_model, nv_cache_num_misses_per_model,
  nv_cache_hit_duration_per_model, nv_cache_miss_duration_per_model]
tenant_metrics: [shoal_tenant_requests_total, shoal_tenant_busy_seconds_total, shoal_tenant_tokens_total]
tenant_status: [name, model, successes, failures, limited, busy_ns, prompt_tokens, completion_tokens]
gpu_metrics: [nv_gpu_memory_total_bytes, nv_gpu_memory_used_bytes, nv_gpu_utilization, nv_gpu_power_usage,
  nv_gpu_power_limit, nv_energy_consumption]

# The keys of `shoal status --json`, each with the keys of its entries.
status:
  name: []
  latency_edges_s: []
  time: []
  silent_routers: []
  host_policies: []
  controller: [node, pid]
  models: [name, version, state, reason, queued, sequences, successes, failures, latencies, recoveries, share,
    rollout, rolled_back, asleep]
  events: [time, level, text]
  instances: [id, name, model, version, state, host_policy, node, pid, detail, restarts, last_fault, running_s,
    shared, memory_bytes]
  routers: [role, node, pid, http, grpc, metrics, ray_fallbacks]
  journal: [location, bytes, survives, error, node, pid]
  nodes: [id, address, draining, labels, resources, memory_budget_bytes, memory_used_bytes]
