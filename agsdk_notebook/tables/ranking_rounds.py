"""The rounds of `--rank`: which rows share a list, and how the ordered lists give a new order.

Selection rounds discard the rows with the fewest Borda points. Sorting rounds then reorder ever smaller blocks of the
remaining rows. The lists are hashed into replay keys, so a change to this module makes users pay again.
"""

import itertools
import math
import random
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fractions import Fraction

#: A selection round keeps at least this share of its rows.
_KEPT_FRACTION = Fraction(3, 10)
#: The number of standard deviations between the losses of the last top row and those of the last kept row.
_SELECTION_Z_SCORE = 3
#: The ratio between the block sizes of consecutive sorting rounds.
_BLOCK_RATIO = Fraction(2, 3)
#: The number of rows with which a sorting round compares each row of a large block.
_SORTING_COMPARISON_COUNT = 30
_OVERLAP_ROUND_COUNT = 4
#: A model favours some positions in a list, so the finalists are ordered in this many shuffles.
_FINAL_REPEAT_COUNT = 6


@dataclass(frozen=True)
class RankingRound:
    """A round that reorders each block of consecutive rows, and then keeps the first `kept_count` rows."""

    #: The start of each block, and the end of the last.
    boundaries: Sequence[int]
    list_size: int
    #: The number of lists in which each row occurs.
    repeat_count: int
    kept_count: int

    @property
    def list_count(self) -> int:
        """The number of lists that `create_lists` returns."""
        block_sizes = (end - start for start, end in itertools.pairwise(self.boundaries))
        return self.repeat_count * sum(min(math.ceil(size / self.list_size), size // 2) for size in block_sizes)

    def create_lists(self, order: Sequence[int], rng: random.Random) -> list[list[int]]:
        """Return the shuffled lists for the rows in `order`. No list spans two blocks or has a single row."""
        lists = []
        for start, end in itertools.pairwise(self.boundaries):
            list_count = math.ceil((end - start) / self.list_size)
            for _ in range(self.repeat_count):
                # Unlike `shuffle`, `random` is guaranteed to give the same sequence in every Python version.
                shuffled = sorted(order[start:end], key=lambda _: rng.random())
                lists += [shuffled[offset::list_count] for offset in range(list_count)]
        return [row_list for row_list in lists if len(row_list) > 1]

    def apply_results(self, order: Sequence[int], ordered_lists: Iterable[Sequence[int]]) -> list[int]:
        """Return the kept rows of `order`, best first, given each list best first. Ties keep their order."""
        points: dict[int, Fraction] = defaultdict(Fraction)
        for ordered_list in ordered_lists:
            for position, row in enumerate(ordered_list, 1):
                points[row] += Fraction(1, 2) - Fraction(position, len(ordered_list) + 1)
        blocks = (order[start:end] for start, end in itertools.pairwise(self.boundaries))
        return [row for block in blocks for row in sorted(block, key=lambda row: -points[row])][: self.kept_count]


def plan_rounds(row_count: int, top: int, list_size: int) -> list[RankingRound]:
    """Return the rounds after which the best `top` of `row_count` rows come first. `list_size` is at least 2."""
    rounds = []
    finalist_count = max(2 * top, list_size)
    while row_count > finalist_count:
        kept_count = math.ceil(row_count * _KEPT_FRACTION)
        if kept_count < finalist_count * 1.5:
            kept_count = finalist_count
        # A row's losses are about Poisson distributed, so their square root has a standard deviation of 1/2.
        comparison_count = row_count * (_SELECTION_Z_SCORE / 2 / (math.sqrt(kept_count) - math.sqrt(top))) ** 2
        repeat_count = math.ceil(comparison_count / (list_size - 1))
        rounds.append(RankingRound((0, row_count), list_size, repeat_count, kept_count))
        row_count = kept_count
    if row_count <= list_size:
        return [*rounds, RankingRound((0, row_count), list_size, min(_FINAL_REPEAT_COUNT, row_count), row_count)]
    block_sizes = [row_count]
    while block_sizes[-1] > list_size:
        block_sizes.append(max(math.floor(block_sizes[-1] * _BLOCK_RATIO), list_size))
    for index, block_size in enumerate(block_sizes + [list_size] * _OVERLAP_ROUND_COUNT):
        # Every second round shifts its blocks by half, so that a row can cross an earlier boundary.
        first_end = block_size // 2 if index % 2 else block_size
        boundaries = (0, *range(first_end, row_count, block_size), row_count)
        repeat_count = math.ceil(min(block_size, _SORTING_COMPARISON_COUNT) / (list_size - 1))
        rounds.append(RankingRound(boundaries, list_size, repeat_count, row_count))
    return rounds
