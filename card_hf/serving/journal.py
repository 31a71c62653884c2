"""The server's log and its Prometheus figures. Neither holds the text of any request."""

import asyncio
import logging
from collections.abc import Mapping

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest

logger = logging.getLogger(__name__)


class Journal:
    def __init__(self) -> None:
        self._repeats: dict[str, int] = {}
        own = self._registry = CollectorRegistry()
        ProcessCollector(registry=own)
        self.requests = Counter("card_hf_requests", "Scoring requests.", ["route", "status"], registry=own)
        self.seconds = Histogram("card_hf_request_seconds", "From a scoring request to its reply.", registry=own)
        self.nones = Counter("card_hf_none_rewards", "Texts for which the function gave None.", registry=own)
        sizes = [2**power for power in range(11)]
        self.batch_texts = Histogram("card_hf_batch_texts", "Texts in a scored batch.", buckets=sizes, registry=own)
        self._waiting = Gauge("card_hf_waiting_texts", "Texts in the queue.", registry=own)
        self._monitor = Gauge("card_hf_monitor", "The hacking monitor's figures.", ["figure"], registry=own)

    def figures(self, waiting: int, monitored: Mapping[str, float]) -> bytes:
        self._waiting.set(waiting)
        for name, value in monitored.items():
            self._monitor.labels(name.removeprefix("monitor/")).set(value)
        return generate_latest(self._registry)

    def note(self, event: str) -> None:
        """Logs an event at once, and its repeats as one count a second, as a burst can bring thousands."""
        if event not in self._repeats:
            logger.warning(event)
            asyncio.get_running_loop().call_later(1, self._log_repeats, event)
        self._repeats[event] = self._repeats.get(event, -1) + 1

    def flush(self) -> None:
        for event in list(self._repeats):
            self._log_repeats(event)

    def _log_repeats(self, event: str) -> None:
        if count := self._repeats.pop(event, 0):
            logger.warning("%d more: %s", count, event.partition("\n")[0])
