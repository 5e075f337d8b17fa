"""Finding the few lines worth matching, at a small multiple of the cost of reading them.

Each block is searched for all cues at once, and only lines with a cue cost any Python. Most big logs repeat a few
templates with other numbers, so there one line of each shape (the line without its hexadecimal digits) stands for all.
"""

from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from itertools import compress, count
from typing import NamedTuple

from ahocorasick_rs import BytesAhoCorasick, Implementation

# Takes a line's number, the line and those after it; says how often a line of this shape is worth reading.
Reader = Callable[[int, bytes, list[bytes]], int]
Search = Callable[[bytes], list[int]]

BLOCK_BYTES = 1 << 18
_BLOCKS_AHEAD = 4
_LINES_AHEAD = 200  # enough for a traceback and the steps after it
_BYTES_AHEAD = 1 << 14
_OVERLAP_BYTES = 1000
_BYTES_PER_READING = 1000  # a huge line counts as many
_REMEMBERED_SHAPES = 100_000
_SAMPLED_LINES = 64
_NUMBERS = b"0123456789abcdef"


class _Block(NamedTuple):
    text: bytes
    ahead: bytes | None  # the lines after it; None for a piece of a huge line, and at the end
    cue_starts: Future[list[int]] | None  # None if it repeats itself, and so isn't searched whole


@cache
def _matcher_for(cues: tuple[str, ...]) -> BytesAhoCorasick:
    return BytesAhoCorasick([cue.encode() for cue in cues], implementation=Implementation.DFA)


class LineFilter:
    def __init__(self, cues: Iterable[str]) -> None:
        self._cues = tuple(dict.fromkeys(cues))
        self._matcher = _matcher_for(self._cues)

    def cues_in(self, line: str) -> list[str]:
        found = self._matcher.find_matches_as_indexes(line.encode().lower(), overlapping=True)
        return [self._cues[index] for index in sorted({index for index, _, _ in found})]

    def read(self, chunks: Iterable[bytes], reader: Reader) -> None:
        readings: Counter[int] = Counter()  # by the hash of a shape, which may itself be huge
        worn_out: set[int] = set()
        number = 1
        for block, ahead, starts in self._searched(chunks):
            if len(readings) > _REMEMBERED_SHAPES:
                readings, worn_out = Counter(), set()
            text = _Varied(block, starts.result()) if starts else _Repeating(block, self._search, worn_out)
            for line, place in text.cued():
                if (shape := hash(_shape(line))) not in worn_out:
                    readings[shape] += 1 + len(line) // _BYTES_PER_READING
                    following = text.following(place)
                    if ahead is not None and len(following) < _LINES_AHEAD:
                        following += ahead.split(b"\n", _LINES_AHEAD)[: _LINES_AHEAD - len(following)]
                    if readings[shape] >= reader(number + text.lines_before(place), line, following):
                        worn_out.add(shape)
            number += text.lines_before(text.end) + (ahead is not None)

    def _searched(self, chunks: Iterable[bytes]) -> Iterator[_Block]:
        """Blocks that don't repeat themselves are searched while earlier ones are read: a search needs no GIL."""
        waiting: deque[_Block] = deque()
        with ThreadPoolExecutor(1) as searcher:
            for block, ahead in _blocks(chunks):
                if b"\r" in block:  # each drawing of a progress bar is a line, but keeps its line's number
                    block = block.replace(b"\r\n", b"\n").removesuffix(b"\r").replace(b"\r", b"\r\n")
                waiting.append(_Block(block, ahead, None if _repeats(block) else searcher.submit(self._search, block)))
                if len(waiting) > _BLOCKS_AHEAD:
                    yield waiting.popleft()
            yield from waiting

    def _search(self, text: bytes) -> list[int]:
        """Where its cues start."""
        return [start for _, start, _ in self._matcher.find_matches_as_indexes(text.lower())]


class _Varied:
    """A block that is searched whole, and never split. Places are offsets, and are asked about in their order."""

    def __init__(self, block: bytes, starts: list[int]) -> None:
        self._block, self._starts, self.end = block, starts, len(block)
        self._redrawn = b"\r" in block
        self._counted = self._lines = 0

    def cued(self) -> Iterator[tuple[bytes, int]]:
        block, end = self._block, -1
        for start in self._starts:
            if start > end:
                end = found if (found := block.find(b"\n", start)) >= 0 else self.end
                yield block[block.rfind(b"\n", 0, start) + 1 : end], end

    def following(self, place: int) -> list[bytes]:
        return self._block[place:].split(b"\n", _LINES_AHEAD + 1)[1 : _LINES_AHEAD + 1]

    def lines_before(self, place: int) -> int:
        self._lines += self._block.count(b"\n", self._counted, place)
        self._lines -= self._redrawn and self._block.count(b"\r\n", self._counted, place)
        self._counted = max(place - 1, 0) if self._block[place - 1 : place] == b"\r" else place
        return self._lines


class _Repeating:
    """A block of which one line of each shape is searched. Places are indexes of lines."""

    def __init__(self, block: bytes, search: Search, worn_out: set[int]) -> None:
        self._block, self._search, self._worn_out = block, search, worn_out
        self._shapes = _shape(block).split(b"\n")
        self.end = len(self._shapes) - 1
        self._redrawn = b"\r" in block
        self._counted = self._drawings = 0

    def cued(self) -> Iterator[tuple[bytes, int]]:
        if not (fresh := {shape for shape in set(self._shapes) if hash(shape) not in self._worn_out}):
            return
        self._lines = self._block.split(b"\n")
        example_of = dict(zip(self._shapes, self._lines, strict=True))
        examples = b"\n".join(example_of[shape] for shape in fresh)
        if wanted := {_shape(line) for line, _ in _Varied(examples, self._search(examples)).cued()}:
            for index in compress(count(), map(wanted.__contains__, self._shapes)):
                yield self._lines[index], index

    def following(self, place: int) -> list[bytes]:
        return self._lines[place + 1 : place + 1 + _LINES_AHEAD]

    def lines_before(self, place: int) -> int:
        if self._redrawn:
            self._drawings += b"\n".join([*self._shapes[self._counted : place], b""]).count(b"\r\n")
            self._counted = place
        return place - self._drawings


def _shape(text: bytes) -> bytes:
    return text.translate(None, _NUMBERS)


def _repeats(block: bytes) -> bool:
    """Whether shapes save more than they cost."""
    sample = block[:_BYTES_AHEAD].split(b"\n", _SAMPLED_LINES)[:_SAMPLED_LINES]
    return 2 * len(set(map(_shape, sample))) < len(sample)


def _blocks(chunks: Iterable[bytes]) -> Iterator[tuple[bytes, bytes | None]]:
    """Whole lines, each block with the lines after it. Huge lines come in pieces, which have None."""
    rest = b""
    for chunk in chunks:
        rest += chunk
        if len(rest) < BLOCK_BYTES:
            continue
        end = rest.rfind(b"\n", -BLOCK_BYTES // 2, -_BYTES_AHEAD)
        if end >= 0:
            block, rest = rest[:end], rest[end + 1 :]
            yield block, rest
        else:
            yield rest, None
            rest = rest[-_OVERLAP_BYTES:].rpartition(b"\n")[2]
    yield rest, None
