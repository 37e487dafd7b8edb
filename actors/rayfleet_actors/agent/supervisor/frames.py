"""Docker's framing of a container's two output streams on one connection."""

_HEADER_BYTES = 8  # the stream, three unused bytes, and the size


class Frames:
    def __init__(self) -> None:
        self._header = b""
        self._stream = 1
        self._left = 0

    def feed(self, data: bytes) -> list[tuple[int, bytes]]:
        """Return the pieces of output in these bytes, each with its stream: 1 or 2."""
        pieces = []
        at = 0
        while at < len(data):
            if self._left:
                piece = data[at : at + self._left]
                pieces.append((self._stream, piece))
                self._left -= len(piece)
            else:
                piece = data[at : at + _HEADER_BYTES - len(self._header)]
                self._header += piece
                if len(self._header) == _HEADER_BYTES:
                    self._stream = self._header[0]
                    self._left = int.from_bytes(self._header[4:])
                    self._header = b""
            at += len(piece)
        return pieces
