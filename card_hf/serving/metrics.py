"""What `/metrics` shows. It holds no text of any request."""

from collections.abc import Mapping

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest


class ServerMetrics:
    def __init__(self) -> None:
        own = self._registry = CollectorRegistry()
        ProcessCollector(registry=own)
        self.requests = Counter("card_hf_requests", "Scoring requests.", ["route", "status"], registry=own)
        self.seconds = Histogram("card_hf_request_seconds", "From a scoring request to its reply.", registry=own)
        sizes = [2**power for power in range(11)]
        self.batch_texts = Histogram("card_hf_batch_texts", "Texts in a scored batch.", buckets=sizes, registry=own)
        self._waiting = Gauge("card_hf_waiting_texts", "Texts in the queue.", registry=own)
        self._monitor = Gauge("card_hf_monitor", "The hacking monitor's figures.", ["figure"], registry=own)

    def page(self, waiting: int, monitored: Mapping[str, float]) -> bytes:
        self._waiting.set(waiting)
        for name, value in monitored.items():
            self._monitor.labels(name.removeprefix("monitor/")).set(value)
        return generate_latest(self._registry)
