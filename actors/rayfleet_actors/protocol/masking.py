"""Takes secrets out of what an action prints. The supervisor runs this, so it needs no other package."""

from collections.abc import Iterable, Iterator

MASK = b"***"
SHORTEST_MASKED = 4  # masking a shorter value would give it away, and shred the log
_SHORTEST_WORD = 8  # the shorter words of a secret are mostly those of any text
_MOST_PENDING = 2**20


def _forms(secret: str) -> Iterator[bytes]:
    """Yield a secret whole, and as a shell leaves it that has split it into lines or words."""
    whole = secret.encode(errors="surrogateescape")
    for part in (whole, *whole.splitlines()):
        yield part.strip()
        yield b" ".join(part.split())
    yield from (word for word in whole.split() if len(word) >= _SHORTEST_WORD)


class Masker:
    """Replaces secret values in a stream, also those that arrive in pieces."""

    def __init__(self, secrets: Iterable[str]) -> None:
        values = {form for secret in secrets for form in _forms(secret)}
        self._values = [value for value in values if len(value) >= SHORTEST_MASKED]
        self._pending = b""  # the end of the stream so far, which may be the beginning of a secret

    @property
    def held_back(self) -> int:
        return len(self._pending)

    def feed(self, data: bytes, last: bool = False) -> bytes:
        """Return as much of the stream as is safe to write, masked."""
        if not self._values:
            return data
        data = self._pending + data
        cut = len(data)
        if not last and len(self._pending) < _MOST_PENDING:
            cut = min(_unfinished_at(data, value) for value in self._values)
        parts = []
        done = 0
        for start, end in self._spans(data):
            if end > cut:
                cut = min(cut, start)
                break
            parts += [data[done:start], MASK]
            done = end
        self._pending = data[cut:]
        return b"".join([*parts, data[done:cut]])

    def by_line(self, lines: bytes) -> bytes:
        """Mask whole lines each by itself, so that the result is the same however they are grouped."""
        if not any(value in lines for value in self._values):
            return lines
        return b"".join(self.feed(line, last=True) for line in lines.splitlines(keepends=True))

    def _spans(self, data: bytes) -> list[list[int]]:
        """Return the start and end of each secret in the data. Those that overlap are joined."""
        found = [[at, at + len(value)] for value in self._values for at in _occurrences(data, value)]
        merged: list[list[int]] = []
        for span in sorted(found):
            if merged and span[0] < merged[-1][1]:
                merged[-1][1] = max(merged[-1][1], span[1])
            else:
                merged.append(span)
        return merged


def masked(text: str, secrets: Iterable[str]) -> str:
    return Masker(secrets).feed(text.encode(errors="replace"), last=True).decode(errors="replace")


def _occurrences(data: bytes, value: bytes, start: int = 0) -> Iterator[int]:
    at = data.find(value, start)
    while at >= 0:
        yield at
        at = data.find(value, at + 1)


def _unfinished_at(data: bytes, value: bytes) -> int:
    """Find where the data's end begins to look like the value's beginning."""
    earliest = max(0, len(data) - len(value) + 1)
    for at in _occurrences(data, value[:1], earliest):
        if value.startswith(data[at:]):
            return at
    return len(data)
