"""The ways in which qwick is fed the tokens that the reference sees whole."""

from dataclasses import dataclass
from itertools import accumulate, pairwise

SHORT_LENGTH = 139
# Rows of the long sequence whose logits are compared: its last ones.
LONG_TAIL = 48
LONG_CHUNK = 1000
# On both sides of the switch from ring to scan at 8 rows, of the convolution's 4 taps and of a page's end.
ODD_CHUNKS = (13, 1, 2, 47, 8, 9, 3, 37, 7, 1, 11)


@dataclass(frozen=True)
class Sequence:
    """A stretch of the one list of tokens, from position 0 on."""

    start: int
    length: int
    num_compared: int

    @property
    def rows(self) -> range:
        return range(self.start, self.start + self.length)

    @property
    def compared_rows(self) -> range:
        return self.rows[-self.num_compared :]


@dataclass(frozen=True)
class Turn:
    """What one sequence brings to a step."""

    slot: int
    rows: range
    starts: bool


Step = list[Turn]


@dataclass(frozen=True)
class Workload:
    sequences: list[Sequence]
    modes: dict[str, list[Step]]

    @property
    def num_tokens(self) -> int:
        return self.sequences[-1].rows.stop

    @property
    def compared_rows(self) -> list[int]:
        return [row for sequence in self.sequences for row in sequence.compared_rows]


def rows_of(step: Step) -> list[int]:
    return [row for turn in step for row in turn.rows]


def _turns(slot: int, sequence: Sequence, counts: list[int]) -> list[Turn]:
    return [
        Turn(slot, sequence.rows[first:end], first == 0) for first, end in pairwise([0, *accumulate(counts)])
    ]


def _alone(turns: list[Turn]) -> list[Step]:
    return [[turn] for turn in turns]


def _prefill(context: int) -> list[int]:
    return [min(LONG_CHUNK, context - done) for done in range(0, context, LONG_CHUNK)]


def one_long_sequence(context: int, num_decoded: int) -> Workload:
    sequence = Sequence(0, context + num_decoded, num_decoded)
    return Workload(
        [sequence], {"long context": _alone(_turns(0, sequence, _prefill(context) + [1] * num_decoded))}
    )


def split_everywhere(length: int) -> Workload:
    """One sequence whole, in chunks, and in two slots that share steps at different positions."""
    sequence = Sequence(0, length, length)
    ends = [end for end in accumulate(ODD_CHUNKS * (length // sum(ODD_CHUNKS) + 1)) if end < length]
    counts = [end - first for first, end in pairwise([0, *ends, length])]
    lanes = zip(_turns(0, sequence, counts[::-1]), _turns(1, sequence, counts), strict=True)
    return Workload(
        [sequence],
        {
            "whole media": _alone(_turns(0, sequence, [length])),
            "chunked media": _alone(_turns(1, sequence, counts)),
            "batched media": [list(turns) for turns in lanes],
        },
    )


def make_workload(context: int) -> Workload:
    """The modes, with `context` tokens before the compared ones in the last."""
    first = Sequence(0, SHORT_LENGTH, SHORT_LENGTH)
    second = Sequence(first.rows.stop, 41, 41)
    long = Sequence(second.rows.stop, context + LONG_TAIL, LONG_TAIL)

    # Slot 0 decodes, then starts another prompt. Slot 2 joins late. Chunks and single rows share steps.
    lanes = [
        _turns(0, second, [5, 1, 1, 1, 1, 1]) + _turns(0, first, [30, 1, 1, 1, 12, 1]),
        _turns(1, first, [1, 1, 70, 1, 8, 8, 1, 45, 1, 1, 1, 1]),
        _turns(2, second, [19, 1, 2, 1, 1, 10, 4, 1, 1, 1]),
    ]
    mixed = [[lanes[0][i], *([lanes[2][i - 2]] if i >= 2 else []), lanes[1][i]] for i in range(len(lanes[0]))]

    return Workload(
        [first, second, long],
        {
            "whole": _alone(_turns(0, first, [SHORT_LENGTH])),
            "chunked": _alone(_turns(1, first, list(ODD_CHUNKS))),
            "token by token": _alone(_turns(2, first, [1] * SHORT_LENGTH)),
            "mixed batch": mixed,
            "long context": _alone(_turns(1, long, [*_prefill(context), 23, *[1] * 20, 5])),
        },
    )
