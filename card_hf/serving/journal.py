"""The server's log of what went wrong. It holds no text of any request."""

import asyncio
import logging
from collections import Counter

logger = logging.getLogger(__name__)


class Journal:
    """Logs an event at once, and its repeats as one count a second, since a burst can repeat it thousands of times."""

    def __init__(self) -> None:
        self._repeats: Counter[str] = Counter()

    def note(self, event: str) -> None:
        if event in self._repeats:
            self._repeats[event] += 1
            return
        logger.warning(event)
        self._repeats[event] = 0
        asyncio.get_running_loop().call_later(1, self._close, event)

    def flush(self) -> None:
        for event in list(self._repeats):
            self._close(event)

    def _close(self, event: str) -> None:
        if count := self._repeats.pop(event, 0):
            logger.warning("%d more: %s", count, event.partition("\n")[0])
