"""What reading one file may cost. Every allowance grows with the file, so only bombs run out."""

from picklegate.core.errors import LimitExceeded
from picklegate.core.records import MAX_DEPTH, Limits

MAX_NAME_LENGTH = 1000
MAX_GLOBALS = 10_000

# Work is counted in skimmed opcodes; these are the relative costs of other steps.
QUICK_OPCODE = 6
EXACT_OPCODE = 20
PICKLE = 200
MEMBER = 700

_USUAL = Limits()


class Budget:
    def __init__(self, limits: Limits, file_size: int) -> None:
        self.limits = limits
        self._scale = max(limits.bytes, _USUAL.bytes, 1100 * file_size)
        self._byte_limit = limits.bytes if limits.bytes < _USUAL.bytes else self._scale
        self._work_limit = self._scale // 10
        self.value_limit = max(limits.bytes // 512, _USUAL.bytes // 512, file_size // 4)
        self._bytes = self._members = self._work = 0
        self._progress = (0, 0)  # the size of the largest compressed stream, and the part done

    def lower_work_limit(self, units: int) -> None:
        self._work_limit = min(self._work_limit, units)

    def note_progress(self, size: int, done: int) -> None:
        self._progress = max(self._progress, (size, done))

    def spend_bytes(self, count: int) -> None:
        self._bytes += count
        if self._bytes > self._byte_limit:
            raise self._past(f"it decompresses to over {self._byte_limit:,} bytes", self._bytes)

    def spend_member(self, work: int) -> None:
        self.spend_work(work)
        self._members += 1
        if self._members > self.limits.members:
            cause = f"it has over {self.limits.members:,} members"
            raise self._past(cause, self._members, "members")

    def spend_work(self, units: int) -> None:
        self._work += units
        if self._work > self._work_limit:
            raise self._past("it unpacks to very many opcodes or members for its size", self._scale)

    def check_values(self, count: int) -> None:
        if count > self.value_limit:
            raise self._past(
                f"its stack and memo hold over {self.value_limit:,} values", 512 * count
            )

    def too_deep(self) -> str:
        depth = self.limits.depth
        enough = min(MAX_DEPTH, 2 * max(depth, _USUAL.depth))
        remedy = f"; `limits: {{depth: {enough}}}` should do" if enough > depth else ""
        return f"it is nested over {depth} deep, which is past `limits.depth`{remedy}"

    def _past(self, cause: str, used: int, key: str = "bytes") -> LimitExceeded:
        """The rest of the file is taken to be like the part that was read, with room to spare."""
        size, done = self._progress
        enough = max(getattr(_USUAL, key), 1 << (4 * used * (size + 1) // (done + 1)).bit_length())
        remedy = f"`limits: {{{key}: {enough}}}` should do"
        return LimitExceeded(f"{cause}, which is past `limits.{key}`; {remedy}")
