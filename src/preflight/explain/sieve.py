"""Finding the few lines worth matching, at a small multiple of the cost of reading them.

A big log repeats a few templates with other numbers. A line's shape is the line without its hexadecimal digits, and
a shape is searched for cues only once. That leaves a few passes in C over each block, and no Python for each line.
"""

import string
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate, compress, count, filterfalse

# Takes a line's number, the line and the few after it; says how often a line of this shape is worth reading.
Reader = Callable[[int, bytes, list[bytes]], int]

BLOCK_BYTES = 1 << 18
_LOOK_AHEAD = 3
_OVERLAP_BYTES = 1000
_BYTES_PER_READING = 1000  # a huge line counts as many
_REMEMBERED_BYTES = 24 << 20
_REMEMBERED_WORDS = 100_000
_BYTES_PER_ENTRY = 150
_NUMBERS = b"0123456789abcdef"
_ONLY_LETTERS = bytes(byte if chr(byte) in string.ascii_lowercase else ord(" ") for byte in range(256))


class Sieve:
    def __init__(self, cues: Iterable[str]) -> None:
        self._cues_of_keyword: dict[bytes, list[bytes]] = defaultdict(list)
        for cue in map(str.encode, cues):
            self._cues_of_keyword[max(cue.translate(_ONLY_LETTERS).split(), key=len)].append(cue)
        self._dull_words: set[bytes] = set()
        self._dull: set[bytes] = set()
        self._readings: Counter[bytes] = Counter()
        self._remembered_bytes = 0

    def sift(self, chunks: Iterable[bytes], read: Reader) -> None:
        self._readings.clear()
        worn_out: set[bytes] = set()
        for first_number, block, ahead in _blocks(chunks):
            if self._remembered_bytes > _REMEMBERED_BYTES:
                self._dull, self._readings, self._remembered_bytes, worn_out = set(), Counter(), 0, set()
            if redrawn := b"\r" in block:  # each drawing of a progress bar is a line, but keeps its line's number
                block = block.replace(b"\r\n", b"\n").removesuffix(b"\r").replace(b"\r", b"\r\n")
            shapes = block.translate(None, _NUMBERS).split(b"\n")
            wanted = set(shapes) - self._dull - worn_out
            if not wanted:
                continue
            lines = block.split(b"\n") + ahead
            if new := wanted - self._readings.keys():
                self._learn(dict(compress(zip(shapes, lines, strict=False), map(new.__contains__, shapes))))
                wanted -= self._dull
            numbers: Sequence[int] = range(first_number, first_number + len(lines))
            if redrawn and wanted:
                numbers = list(accumulate((not line.endswith(b"\r") for line in lines), initial=first_number))
            for index in compress(count(), map(wanted.__contains__, shapes)):
                shape = shapes[index]
                self._readings[shape] += 1 + len(shape) // _BYTES_PER_READING
                worth = read(numbers[index], lines[index], lines[index + 1 : index + 1 + _LOOK_AHEAD])
                if self._readings[shape] >= worth:
                    wanted.remove(shape)
                    worn_out.add(shape)

    def _learn(self, line_of_shape: dict[bytes, bytes]) -> None:
        text = b"\n".join(line_of_shape.values()).lower()
        ends = list(accumulate(len(line) + 1 for line in line_of_shape.values()))
        shapes = list(line_of_shape)
        dull = set(shapes)
        for cue in self._possible_cues(text):
            position = text.find(cue)
            while position >= 0:
                index = bisect_right(ends, position)
                dull.discard(shapes[index])
                position = text.find(cue, ends[index])
        self._dull |= dull
        self._remembered_bytes += len(text) + _BYTES_PER_ENTRY * len(shapes)

    def _possible_cues(self, text: bytes) -> list[bytes]:
        """Even where no lines repeat, words do: only those not seen before need searching."""
        words = set(filterfalse(self._dull_words.__contains__, text.translate(_ONLY_LETTERS).split()))
        keywords = list(filter(b" ".join(words).__contains__, self._cues_of_keyword))
        if len(self._dull_words) < _REMEMBERED_WORDS:
            short = (word for word in words if len(word) < _BYTES_PER_ENTRY)
            self._dull_words.update(word for word in short if not any(map(word.__contains__, keywords)))
        return [cue for keyword in keywords for cue in self._cues_of_keyword[keyword]]


def _blocks(chunks: Iterable[bytes]) -> Iterator[tuple[int, bytes, list[bytes]]]:
    """Whole lines, each block with its first line's number and the lines after it. Huge lines come in pieces."""
    number, rest = 1, b""
    for chunk in chunks:
        rest += chunk
        if len(rest) < BLOCK_BYTES:
            continue
        block, *ahead = rest.rsplit(b"\n", _LOOK_AHEAD + 1)
        if ahead and len(rest) - len(block) < BLOCK_BYTES // 2:
            yield number, block, ahead
            number += block.count(b"\n") + 1
            rest = b"\n".join(ahead)
        else:
            yield number, rest, []
            number += rest.count(b"\n")
            rest = rest[-_OVERLAP_BYTES:].rpartition(b"\n")[2]
    yield number, rest, []
