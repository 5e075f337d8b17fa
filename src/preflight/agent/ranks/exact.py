"""Matrix products whose answer is known to the last bit, and comparing results bit for bit.

The operands are whole numbers, as wide as lets every partial sum stay exact, so the order of summing doesn't matter.
Rows of positive numbers then give sums that fill the accumulator down to its lowest bit, and rows of both signs give
sums of every size. Rows and columns repeat, so the host can work the answer out in integers at little cost.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

_ROWS, _COLUMNS = 61, 67  # primes, so that no tile of a kernel looks like its neighbour


class KnownProduct(NamedTuple):
    left: Any
    right: Any
    answer: Any


def known_product(size: int, dtype: Any, device: Any, seed: int = 0) -> KnownProduct:
    import torch

    accumulator = torch.float64 if dtype == torch.float64 else torch.float32
    spare = _significant_bits(accumulator) - (size - 1).bit_length()
    left_bits, right_bits = (min(bits, _significant_bits(dtype)) for bits in (spare // 2, spare - spare // 2))
    chance = torch.Generator().manual_seed(seed)
    rows = torch.randint(1 << left_bits - 1, 1 << left_bits, (_ROWS, size), generator=chance)
    rows[::2] *= torch.randint(2, rows[::2].shape, generator=chance) * 2 - 1
    columns = torch.randint(1 << right_bits - 1, 1 << right_bits, (_COLUMNS, size), generator=chance)

    def scaled(numbers: Any, bits: int) -> Any:
        """By a power of two, which changes no digit and keeps float16 from overflowing."""
        return (numbers.double() / 2.0**bits).to(accumulator).to(dtype).to(device)

    each_row, each_column = (torch.arange(size, device=device) % period for period in (_ROWS, _COLUMNS))
    return KnownProduct(
        scaled(rows, left_bits)[each_row],
        scaled(columns, right_bits)[each_column].t().contiguous(),
        scaled(rows @ columns.t(), left_bits + right_bits)[each_row][:, each_column].contiguous(),
    )


def _significant_bits(dtype: Any) -> int:
    import torch

    return 1 - round(math.log2(torch.finfo(dtype).eps))


def bits_of(tensor: Any) -> Any:
    """As numbers, NaN would differ from itself and 0 would equal -0."""
    import torch

    return tensor.reshape(-1).view({2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.element_size()])


def mistake_in(result: Any, expected: Any) -> str | None:
    import torch

    got, wanted = bits_of(result), bits_of(expected)
    if torch.equal(got, wanted):
        return None
    places = (got != wanted).nonzero()
    if not len(places):
        return "it differed at the first reading, and not at the second"
    first, digits = int(places[0]), 2 * result.element_size()
    read, due = (f"0x{int(bits[first]) % 16**digits:0{digits}x}" for bits in (got, wanted))
    return f"{len(places)} of {len(got)} elements; element {first} is {read} instead of {due}"
