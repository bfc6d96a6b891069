"""What the server tells Prometheus."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest

from plannable.loop.fleet import Fleet

BUCKETS = (0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1, 3, 10)  # seconds


class Metrics:
    def __init__(self, fleet: Fleet) -> None:
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self._requests = Counter("plannable_requests", "Requests answered", ["route", "status"], registry=registry)
        self._seconds = Histogram(
            "plannable_request_seconds", "Time to answer", ["route"], registry=registry, buckets=BUCKETS
        )
        self.anomalies = Counter("plannable_anomalies", "Reported transitions that were anomalous", registry=registry)
        stored = Gauge("plannable_transitions", "Transitions in the ledger", registry=registry)
        stored.set_function(lambda: len(fleet.ledger))
        version = Gauge("plannable_model_version", "The version in use", registry=registry)
        version.set_function(lambda: fleet.versions.current.number)

    def count(self, route: str, status: int, seconds: float) -> None:
        self._requests.labels(route, status).inc()
        self._seconds.labels(route).observe(seconds)

    def text(self) -> bytes:
        return generate_latest(self._registry)
