"""What is typed at a terminal, on its way there."""

import os

MOST_WAITING = 2**16
_MOST_TYPISTS = 64


class Keyboard:
    """Takes each of a typist's keys once, however often a broken connection has them sent."""

    def __init__(self) -> None:
        self.waiting = bytearray()  # the terminal is full, as its program does not read
        self._taken: dict[str, int] = {}  # by typist, the latest last

    def take(self, typist: str, offset: int, keys: bytes) -> int:
        """Take what is new of these keys, as far as there is room. Returns the offset to go on from."""
        taken = max(self._taken.pop(typist, offset), offset)
        new = keys[taken - offset :][: MOST_WAITING - len(self.waiting)]
        self.waiting += new
        self._taken[typist] = taken + len(new)
        if len(self._taken) > _MOST_TYPISTS:
            del self._taken[next(iter(self._taken))]
        return self._taken[typist]

    def pass_on(self, descriptor: int) -> None:
        try:
            while self.waiting:
                del self.waiting[: os.write(descriptor, self.waiting)]
        except BlockingIOError:
            pass
        except OSError:  # it has ended
            self.waiting.clear()
