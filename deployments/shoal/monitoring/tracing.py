"""Turns the traces of sampled requests into OpenTelemetry spans, and sends them over OTLP."""

import asyncio
import time
from collections import Counter
from functools import partial

from opentelemetry import trace as otel
from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from shoal_cluster.core.live_settings import LiveSettings, TraceConfig, TraceSettings
from shoal_cluster.core.request import Failure, Request, Result
from shoal_cluster.core.trace import Trace
from shoal_cluster.routing.gateway import Export, Gateway

_EXPORT_EVERY_MS = 1000
_EXPORT_TIMEOUT_S = 3
_MAX_TEXT = 1024


class Sampler:
    """Decides which requests to trace: as the caller's traceparent says, or else one in every `trace_rate`."""

    def __init__(self) -> None:
        self._live_settings = LiveSettings()
        self._by_model: dict[str, TraceSettings] = {}
        self._seen: Counter[str] = Counter()
        self._traced: Counter[str] = Counter()

    def wants(self, live_settings: LiveSettings, model: str, sampled_by_caller: bool | None) -> bool:
        if live_settings is not self._live_settings:
            if live_settings.trace_changes != self._live_settings.trace_changes:
                self._seen, self._traced = Counter(), Counter()
            self._live_settings, self._by_model = live_settings, {}
        settings = self._by_model.get(model) or self._by_model.setdefault(model, live_settings.traces_of(model))
        budget = model if "trace_count" in live_settings.overrides.get(model, ()) else ""
        if settings.trace_level == ("OFF",) or self._traced[budget] == settings.trace_count:
            return False
        self._seen[model] += sampled_by_caller is None
        is_due = settings.trace_rate > 0 and self._seen[model] % settings.trace_rate == 0
        wanted = is_due if sampled_by_caller is None else sampled_by_caller
        self._traced[budget] += wanted
        return wanted


class Tracer:
    """Samples a router's requests, and exports their traces as OpenTelemetry spans."""

    def __init__(self, gateway: Gateway, config: TraceConfig) -> None:
        self._subscription = gateway.subscription
        self._sampler = Sampler()
        self._propagator = TraceContextTextMapPropagator()
        self._provider = TracerProvider(resource=Resource.create(config.resource), shutdown_on_exit=False)
        exporter = OTLPSpanExporter(config.url, timeout=_EXPORT_TIMEOUT_S)
        self._provider.add_span_processor(BatchSpanProcessor(exporter, schedule_delay_millis=_EXPORT_EVERY_MS))
        self._tracer = self._provider.get_tracer("shoal")

    def sample(self, model: str, request: Request) -> Export | None:
        parent = (
            self._propagator.extract({"traceparent": request.traceparent}, Context())
            if request.traceparent
            else Context()
        )
        caller = otel.get_current_span(parent).get_span_context()
        sampled = caller.trace_flags.sampled if caller.is_valid else None
        if not self._sampler.wants(self._subscription.routing_table.live_settings, model, sampled):
            return None
        request.trace = request.trace or Trace()
        span = self._start(f"infer {model}", parent, time.time(), otel.SpanKind.SERVER)
        self._propagator.inject(headers := dict[str, str](), otel.set_span_in_context(span))
        request.traceparent = headers["traceparent"]  # The spans that the model makes belong under this one.
        return partial(self._export, span, request.trace, request.id)

    async def close(self) -> None:
        await asyncio.to_thread(self._provider.shutdown)

    def _export(self, span: otel.Span, own: Trace, request_id: str, result: Result) -> None:
        ended = time.time()
        span.set_attribute("shoal.id", request_id[:_MAX_TEXT])
        if isinstance(result, Failure):
            span.set_status(otel.StatusCode.ERROR, result.message[:_MAX_TEXT])
        elif result.trace and result.trace.queued == own.queued:  # A retry's answer has an older trace.
            own = result.trace
        self._end_with_children(span, own, ended)

    def _end_with_children(self, span: otel.Span, trace: Trace, ended: float) -> None:
        span.set_attributes({"shoal.model": trace.model, "shoal.version": trace.version})
        context = children_context = otel.set_span_in_context(span)
        if trace.compute_ended:
            self._start("queue", context, trace.queued).end(_ns(trace.batched))
            batch = self._start("batch", context, trace.batched)
            batch.set_attribute("shoal.batch_size", trace.batch_size)
            compute = self._start("instance", otel.set_span_in_context(batch), trace.compute_started)
            compute.set_attributes({"shoal.instance": trace.instance, "shoal.node": trace.node})
            children_context = otel.set_span_in_context(compute)
            compute.end(_ns(trace.compute_ended))
            batch.end(_ns(ended))
        for child in trace.children:
            self._end_with_children(
                self._start(f"infer {child.model}", children_context, child.queued), child, child.finished
            )
        span.end(_ns(ended))

    def _start(self, name: str, parent: Context, at: float, kind: otel.SpanKind = otel.SpanKind.INTERNAL) -> otel.Span:
        return self._tracer.start_span(name, parent, kind, start_time=_ns(at))


def _ns(seconds: float) -> int:
    return int(seconds * 1e9)
