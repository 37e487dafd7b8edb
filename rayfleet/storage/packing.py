"""Decides how files are cut into pieces, and which pieces share an object."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from rayfleet.errors import LimitExceeded
from rayfleet.storage.manifests import MOST_PIECES, PIECE_BYTES, Manifest, Piece
from rayfleet.storage.scanning import Found

SMALL_BYTES = 2**20  # a piece under this size goes into a pack
_LEAST_PACK_BYTES = 2 * 2**20
_MOST_PACK_BYTES = 8 * 2**20
_LEAST_LIVE_SHARE = 0.25
_MOST_TAIL_PIECES = 32


@dataclass(slots=True)
class Cut:
    """A part of a local file that becomes a piece."""

    file: Found
    start: int
    size: int
    digest: str = ""  # until it has been read


def cut_up(file: Found, earlier: Sequence[Piece] = ()) -> list[Cut]:
    """Cut a file into pieces. One that may have been appended to is cut where it was earlier, too."""
    if file.size > (MOST_PIECES - _MOST_TAIL_PIECES) * PIECE_BYTES:
        raise LimitExceeded(f"{file.source} is too large: a stored file must be under 4 TiB. Split it.")
    tail_start = file.size - file.size % PIECE_BYTES
    starts = set(range(0, file.size, PIECE_BYTES))
    earlier_ends = []
    end = 0
    for piece in earlier:
        end += piece.size
        if tail_start < end < file.size:
            earlier_ends.append(end)
    if end <= file.size and len(earlier_ends) < _MOST_TAIL_PIECES:
        starts.update(earlier_ends)
    edges = [*sorted(starts), file.size]
    return [Cut(file, edges[index], edges[index + 1] - edges[index]) for index in range(len(starts))]


def cut_as_before(file: Found, earlier: Sequence[Piece]) -> list[Cut]:
    """Give the cuts of a file that has not changed, with their digests."""
    cuts = []
    start = 0
    for piece in earlier:
        cuts.append(Cut(file, start, piece.size, piece.digest))
        start += piece.size
    return cuts


def worth_keeping(base: Manifest, digests: set[str]) -> list[Piece]:
    """Find these pieces in an earlier tree, except in packs that they would keep alive for little."""
    pieces = (piece for entry in base.entries for piece in entry.pieces)
    live = {piece.digest: piece for piece in pieces if piece.digest in digests}
    live_bytes: Counter[str] = Counter()
    for piece in live.values():
        live_bytes[piece.object] += piece.size
    wasteful = {name for name, size in live_bytes.items() if _is_mostly_dead(size, base.objects[name])}
    return [piece for piece in live.values() if piece.object not in wasteful]


def _is_mostly_dead(live_bytes: int, size: int) -> bool:
    return live_bytes < size * _LEAST_LIVE_SHARE and size - live_bytes > SMALL_BYTES


def in_packs(cuts: Iterable[Cut]) -> Iterator[list[Cut]]:
    """Group small pieces. Their digests say where a pack ends, so a change disturbs only nearby packs."""
    pack: list[Cut] = []
    held = 0
    for cut in cuts:
        pack.append(cut)
        held += cut.size
        may_end = int(cut.digest[:8], 16) % _LEAST_PACK_BYTES < cut.size
        if held >= _MOST_PACK_BYTES or (may_end and held >= _LEAST_PACK_BYTES):
            yield pack
            pack = []
            held = 0
    if pack:
        yield pack
