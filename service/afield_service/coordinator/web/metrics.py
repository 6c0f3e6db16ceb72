"""A cluster's status as Prometheus metrics. What is not known has no sample."""

from collections.abc import Iterator

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from afield_service.status.summary import Entry

# What `generate_latest` writes. The library's own constant has moved on to later versions.
CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
# No metric has a context as a label, since each context would leave a series behind.
_OF_EACH_WORKER = [
    (GaugeMetricFamily, "up", "answered", "Whether it answered."),
    (GaugeMetricFamily, "silent_seconds", "silent_s", "How long it has not answered."),
    (GaugeMetricFamily, "busy_contexts", "busy_contexts", "Contexts with unfinished work."),
    (GaugeMetricFamily, "tensors", "live_tensors", "Live tensors."),
    (GaugeMetricFamily, "memory_bytes", "held_bytes", "What contexts and containers hold."),
    (GaugeMetricFamily, "memory_free_bytes", "free_bytes", "What is left of the limit."),
    (GaugeMetricFamily, "memory_limit_bytes", "memory_limit_bytes", "The limit for tensors."),
    (GaugeMetricFamily, "context_bytes", "context_bytes", "What contexts hold."),
    (GaugeMetricFamily, "silent_client_bytes", "silent_client_bytes", "What silent ones hold."),
    (GaugeMetricFamily, "container_bytes", "named_bytes", "What variables in containers hold."),
    (GaugeMetricFamily, "kept_bytes", "kept_bytes", "What names without a client keep."),
    (GaugeMetricFamily, "threads", "threads", "Threads for kernels."),
    (CounterMetricFamily, "ops", "ops", "Ops that have finished, failed or been skipped."),
    (CounterMetricFamily, "failures", "failures", "Ops that failed first-hand."),
    (CounterMetricFamily, "sent_bytes", "sent_bytes", "Arrays sent to clients and workers."),
    (CounterMetricFamily, "received_bytes", "received_bytes", "Arrays received from them."),
    (CounterMetricFamily, "cpu_seconds", "cpu_s", "Processor time, without that of helpers."),
]


class _Collector(Collector):
    """Gives prometheus_client the metrics of one status."""

    def __init__(self, data: Entry) -> None:
        self._data = data

    def collect(self) -> Iterator[Metric]:
        data = self._data
        for name, value, meaning in _of_the_cluster(data):
            if value is not None:
                yield GaugeMetricFamily(f"afield_{name}", meaning, value)
        lost = [{"name": worker["name"], "answered": False} for worker in data["lost_workers"]]
        for kind, name, key, meaning in _OF_EACH_WORKER:
            family = kind(f"afield_worker_{name}", meaning, labels=["worker"])
            for worker in (*data["workers"], *lost):
                if worker.get(key) is not None:
                    family.add_metric([worker["name"]], worker[key])
            yield family


def _of_the_cluster(data: Entry) -> list[tuple[str, float | None, str]]:
    workers, contexts = data["workers"], data["contexts"]
    # A sum that lacks a worker would pass for a fall.
    memory = {} if data["memory"]["is_partial"] else data["memory"]
    return [
        ("healthy", data["health"] == "healthy", "Whether the status has no problem."),
        ("workers", len(workers), "Members of the cluster."),
        ("silent_workers", sum(not x["answered"] for x in workers), "Members with no answer."),
        ("missing_workers", data["expected_workers"] - len(workers), "Lost, or yet to join."),
        ("contexts", len(contexts), "Open contexts."),
        ("silent_contexts", sum(bool(x["silent_s"]) for x in contexts), "With a silent client."),
        ("memory_bytes", memory.get("held_bytes"), "What contexts and containers hold."),
        ("memory_free_bytes", memory.get("free_bytes"), "What is left of the workers' limits."),
        ("memory_limit_bytes", memory.get("limit_bytes"), "The sum of the workers' limits."),
        ("view", data["view_id"], "Rises with each join or loss."),
    ]


def render(data: Entry) -> bytes:
    return generate_latest(_Collector(data))
