"""What reading one file may cost. Every allowance grows with the file, so only bombs run out."""

import sys

from picklegate.core.errors import LimitExceeded
from picklegate.core.records import Limits

MAX_NAME_LENGTH = 1000
MAX_GLOBALS = 10_000

# Work is counted in skimmed opcodes; these are the relative costs of other steps.
EXACT_OPCODE = 20
PICKLE = 200
MEMBER = 1500


class Budget:
    def __init__(self, limits: Limits, file_size: int) -> None:
        self.limits = limits
        usual = max(limits.bytes, Limits().bytes, 1100 * file_size)
        self._byte_limit = limits.bytes if limits.bytes < Limits().bytes else usual
        self._work_limit = usual // 10
        self._value_limit = max(2_000_000, limits.bytes // 512, file_size // 4)
        self._bytes = self._members = self._work = self._checks = 0
        self._blocks_at_start: int | None = None

    def lower_work_limit(self, units: int) -> None:
        self._work_limit = min(self._work_limit, units)

    def spend_bytes(self, count: int) -> None:
        self._bytes += count
        if self._bytes > self._byte_limit:
            raise LimitExceeded(
                f"it decompresses to more than the limit of {self._byte_limit:,} bytes"
                " (`limits.bytes`)"
            )

    def spend_member(self, work: int) -> None:
        self.spend_work(work)
        self._members += 1
        if self._members > self.limits.members:
            raise LimitExceeded(
                f"it has more than the limit of {self.limits.members:,} members (`limits.members`)"
            )

    def spend_work(self, units: int) -> None:
        self._work += units
        if self._work > self._work_limit:
            raise LimitExceeded(
                "it unpacks to more opcodes or members than the work limit for its size"
                " (`limits.bytes` raises it)"
            )

    def check_values(self, slots: int) -> None:
        """Bound the stack and memo: their `slots`, and the objects alive in them."""
        self._checks += 1
        if self._checks % 16 != 1:
            return
        # Asking the allocator costs nothing per opcode, and sees values nested in others too.
        blocks = sys.getallocatedblocks()
        if self._blocks_at_start is None:
            self._blocks_at_start = blocks
        if blocks - self._blocks_at_start + slots // 2 > self._value_limit:
            raise LimitExceeded(
                f"its stack and memo hold more than the limit of {self._value_limit:,} values"
                " (`limits.bytes` raises it)"
            )
