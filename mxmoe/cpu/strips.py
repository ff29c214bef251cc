"""Reading the shuffled layout, a strip at a time.

The layout keeps one block of 16 outputs in 256 consecutive bytes. A transpose gives each output its own int32 lane, so
a dot product needs no sum across lanes, and the shuffled scales already have one output to a lane.
"""

from typing import Any, NamedTuple

from mxmoe.cpu.isa import ISA
from mxmoe.cpu.job import CACHE_LINE, GROUP_BYTES
from mxmoe.cpu.vector import I32, I64, Value, when
from mxmoe.formats import BLOCK
from mxmoe.shuffle import PAD

PANEL_BYTES = 256  # one block's codes for 16 outputs; also 8 blocks' scales for 32 outputs
BLOCKS_AHEAD = 16  # the prefetch leads by at least 8 KB; half of that costs 15% at one token

# The transpose stays within 128 bits, so lane i of a register gets this one of its outputs.
OUTPUT_OF_LANE = [lane % 4 * (ISA.lanes // 4) + lane // 4 for lane in range(ISA.lanes)]


class Walk(NamedTuple):
    """The order in which a thread reads strips: for one group after another, the same range of its expert's."""

    codes: int
    scales: int
    strips: int  # of one matrix, before padding
    blocks: int  # of one strip, before padding
    paired: int  # 1 if each strip of gate is followed by that of up, else 0
    first: int
    span: int


class Strip:
    """The strip at one step of a `Walk`."""

    def __init__(self, job: Any, walk: Any, step: Value) -> None:
        self.blocks: Value = walk.blocks
        lead, _ = divmod(walk.blocks + (BLOCKS_AHEAD - 1), walk.blocks)
        self._codes, self._scales = _addresses(job, walk, step)
        self._near, self._far = (_addresses(job, walk, step + lead + further) for further in (0, 3))

    def codes(self, block: Value, output: Value) -> list[Value]:
        """For a register of outputs from `output` on: 4 vectors, with 8 consecutive codes in each lane."""
        lanes = ISA.lanes
        address = self._codes + ((output >> 4) * _padded(self.blocks) + block) * PANEL_BYTES + (output & 15) * 16
        words = [address.load(I32, lanes, 4 * lanes * index) for index in range(4)]
        low = [base + lane for base in range(0, lanes, 4) for lane in (0, lanes, 1, lanes + 1)]
        high = [lane + 2 for lane in low]
        for _ in range(2):  # two rounds of interleaving transpose each 4 x 4
            words = [words[index].pick(half, words[index + 2]) for index in range(2) for half in (low, high)]
        return words

    def scales(self, block: Value, output: Value) -> Value:
        """The scale bytes that go with `codes`, as int32."""
        address = self._scales + (block >> 3) * PANEL_BYTES + (block & 3) * 64 + (output & 15) * 4
        byte = ((block >> 1) & 2) + (output >> 4)
        return (address.load(I32, ISA.lanes).pick(OUTPUT_OF_LANE) >> (byte * 8).to(I32)) & 255

    def prefetch(self, block: Value) -> None:
        """Fetch one block's share of a coming strip, in the order of memory, and fill the TLB for a later one.

        Strips are too short and too scattered for the hardware's prefetcher: alone, it takes twice as long.
        """
        offsets = block * 2 * PANEL_BYTES, block * BLOCK
        codes, scales = (start + offset for start, offset in zip(self._near, offsets, strict=True))
        for line in range(0, 2 * PANEL_BYTES, CACHE_LINE):
            codes.prefetch(line)
        scales.prefetch()
        with when((block & 7) < 1):  # 8 blocks of codes fill a page
            for start, offset in zip(self._far, offsets, strict=True):
                (start + offset).prefetch()


def _padded(blocks: Value) -> Value:
    return (blocks + (PAD // BLOCK - 1)) & -(PAD // BLOCK)


def _addresses(job: Any, walk: Any, step: Value) -> tuple[Value, Value]:
    """Where a strip's codes and scales start. Steps past the end of the walk stay in the last group."""
    group, index = divmod(step, walk.span << walk.paired)
    group = group.at_most(job.scratch.load(I64) - 1)
    expert = (job.scratch + job.groups + group * GROUP_BYTES).load(I64)
    matrix = (expert << walk.paired) + (index & walk.paired)
    strip = matrix * _padded(walk.strips) + walk.first + (index >> walk.paired)
    first_block = strip * _padded(walk.blocks)
    return walk.codes + first_block * 2 * PANEL_BYTES, walk.scales + first_block * BLOCK
