"""Waits on sockets, and runs what other threads post. asyncio cannot take over a socket that has TLS."""

import selectors
import socket
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any


class Loop:
    def __init__(self) -> None:
        self._selector = selectors.DefaultSelector()
        self._posted: deque[Callable[[], object]] = deque()
        self._is_woken = False
        self._bell, self._bell_pull = socket.socketpair()
        self._bell_pull.setblocking(False)
        with suppress(OSError):  # on Windows the pair is TCP, which would hold a small write back
            self._bell_pull.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.watch(self._bell, lambda _: self._bell.recv(4096))

    def post(self, work: Callable[..., object], *arguments: Any) -> None:
        """Have the loop's thread call this. It is the only method that other threads may use."""
        self._posted.append(partial(work, *arguments))
        if not self._is_woken:
            self._is_woken = True
            with suppress(OSError):  # the loop has ended
                self._bell_pull.send(b"\0")

    def watch(
        self, source: socket.socket, on_ready: Callable[[int], object], for_writing: bool = False
    ) -> None:
        events = selectors.EVENT_READ | (selectors.EVENT_WRITE if for_writing else 0)
        try:
            self._selector.modify(source, events, on_ready)
        except KeyError:
            self._selector.register(source, events, on_ready)

    def forget(self, source: socket.socket) -> None:
        self._selector.unregister(source)

    def turn(self, timeout: float) -> None:
        for key, events in self._selector.select(0 if self._posted else timeout):
            key.data(events)
        self._is_woken = False
        for _ in range(len(self._posted)):
            self._posted.popleft()()

    def close(self) -> None:
        self._selector.close()
        self._bell.close()
        self._bell_pull.close()
