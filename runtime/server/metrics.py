"""What `/metrics` reports."""

from collections.abc import Iterable, Iterator
from functools import partial

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from runtime.engine.engine import Engine

_SECONDS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300)


def process_metrics() -> list[Metric]:
    return list(ProcessCollector(registry=None).collect())


def labelled(reports: Iterable[tuple[str, list[Metric]]], label: str) -> list[Metric]:
    """Merge several engines' metrics. Each one's name becomes the value of `label`."""
    merged: dict[str, Metric] = {}
    for name, families in reports:
        for each in families:
            family = merged.setdefault(each.name, Metric(each.name, each.documentation, each.type))
            family.samples += [one._replace(labels={**one.labels, label: name}) for one in each.samples]
    return list(merged.values())


class HttpMetrics:
    """The counters of the process to which the clients connect."""

    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        counter = partial(Counter, namespace="ingot", registry=self.registry)
        self.requests = counter("requests", "Responses that were started.", ["route", "status"])
        self.dropped = counter("requests_dropped", "Requests whose client left before the end.")


class EngineMetrics(Collector):
    """The metrics of one engine."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self.registry = engine, CollectorRegistry()
        counter = partial(Counter, namespace="ingot", registry=self.registry)
        histogram = partial(Histogram, namespace="ingot", buckets=_SECONDS, registry=self.registry)
        self.prompt_tokens = counter("prompt_tokens", "Of finished requests, cached ones included.")
        self.cached_tokens = counter("cached_tokens", "Prompt tokens that were found in the prefix cache.")
        self.generated_tokens = counter("generated_tokens", "Tokens generated.")
        self.first_token = histogram("first_token_seconds", "From a request's arrival to its first token.")
        self.duration = histogram("request_seconds", "From a request's arrival to its last token.")
        self.registry.register(self)

    def collect(self) -> Iterator[Metric]:
        scheduler = self._engine.scheduler
        load = scheduler.stats()
        yield GaugeMetricFamily("ingot_replies_running", "Replies that are in prefill or decode.", load.running)
        yield GaugeMetricFamily("ingot_replies_waiting", "Replies that wait for room.", load.waiting)
        yield GaugeMetricFamily("ingot_cache_slots_in_use", "Held by running replies.", load.slots_in_use)
        yield GaugeMetricFamily("ingot_cache_slots_idle", "Kept for reuse, until they are needed.", load.slots_cached)
        yield GaugeMetricFamily("ingot_cache_slots", "The cache's capacity.", self._engine.limits.capacity)
        yield CounterMetricFamily("ingot_steps", "Calls of the model.", scheduler.steps)
        yield CounterMetricFamily("ingot_drafted_tokens", "Draft tokens that were accepted.", scheduler.accepted_drafts)
        yield CounterMetricFamily("ingot_preemptions", "Times that a reply gave up its slots.", scheduler.preemptions)
