"""Calls that run in the background, so that a slow one delays no listing and no other machine."""

import logging
import threading
from collections.abc import Callable

from rayfleet_provider.errors import CloudError

logger = logging.getLogger(__name__)


class Errands:
    """Any thread may send one. An errand that fails is only logged: whoever sent it sends it again."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._threads: dict[str, threading.Thread] = {}

    def send(self, name: str, errand: Callable[[], None]) -> None:
        """Start an errand, unless one of this name is under way."""

        def run() -> None:
            try:
                errand()
            except CloudError as error:
                logger.warning("Could not %s: %s; will try again", name, error)
            finally:
                with self._lock:
                    del self._threads[name]

        with self._lock:
            if name not in self._threads:
                thread = threading.Thread(target=run, name=name, daemon=True)
                thread.start()
                self._threads[name] = thread

    def wait(self) -> None:
        """Wait until none is under way."""
        while thread := self._any():
            thread.join()

    def _any(self) -> threading.Thread | None:
        with self._lock:
            return next(iter(self._threads.values()), None)
