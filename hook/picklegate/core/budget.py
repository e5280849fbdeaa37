"""What reading one file may cost: bytes decompressed, members opened, work done, values kept.

Each allowance but that of members grows with the file, so that only a bomb runs out. When one does,
the message gives a value for the policy's `limits` that should be enough.
"""

from picklegate.core.errors import LimitExceeded
from picklegate.core.records import MAX_DEPTH, Limits

MAX_NAME_LENGTH = 1000
MAX_GLOBALS = 10_000

# Work is counted in skimmed opcodes. These are the relative costs of other steps.
QUICK_OPCODE = 6
EXACT_OPCODE = 20
PICKLE = 200
MEMBER = 700

_DEFAULT = Limits()
_BEST_DEFLATE_RATIO = 1100  # no gzip or zip file unpacks to more times its size
# How much of `limits.bytes` stands for a unit of work, and for a value.
_BYTES_PER_WORK = 10
_BYTES_PER_VALUE = 512
_FILE_BYTES_PER_VALUE = 4
_ROOM_TO_SPARE = 4


class Budget:
    def __init__(self, limits: Limits, file_size: int) -> None:
        self.limits = limits
        # A policy that lowers `limits.bytes` lowers the limit on bytes, and no other.
        never_lowered = max(limits.bytes, _DEFAULT.bytes)
        self.value_limit = max(
            never_lowered // _BYTES_PER_VALUE, file_size // _FILE_BYTES_PER_VALUE
        )
        self._scale = max(never_lowered, _BEST_DEFLATE_RATIO * file_size)
        self._work_limit = self._scale // _BYTES_PER_WORK
        self._byte_limit = limits.bytes if limits.bytes < _DEFAULT.bytes else self._scale

        self._bytes = 0
        self._members = 0
        self._work = 0
        self._progress = (0, 0)

    def lower_work_limit(self, units: int) -> None:
        self._work_limit = min(self._work_limit, units)

    def note_progress(self, size: int, done: int) -> None:
        """Note how far a compressed stream has been read. The largest one speaks for the file."""
        self._progress = max(self._progress, (size, min(done, size)))

    def spend_bytes(self, count: int) -> None:
        self._bytes += count
        if self._bytes > self._byte_limit:
            cause = f"it decompresses to over {self._byte_limit:,} bytes"
            raise self._exceeded("bytes", cause, self._bytes)

    def spend_member(self, work: int) -> None:
        self.spend_work(work)
        self._members += 1
        if self._members > self.limits.members:
            cause = f"it has over {self.limits.members:,} members"
            raise self._exceeded("members", cause, self._members)

    def spend_work(self, units: int) -> None:
        self._work += units
        if self._work > self._work_limit:
            cause = "it unpacks to very many opcodes or members for its size"
            raise self._exceeded("bytes", cause, self._scale)

    def check_values(self, count: int) -> None:
        if count > self.value_limit:
            cause = f"its stack and memo hold over {self.value_limit:,} values"
            raise self._exceeded("bytes", cause, _BYTES_PER_VALUE * count)

    def too_deep(self) -> str:
        """The message for containers that are nested past the limit."""
        depth = self.limits.depth
        message = f"it is nested over {depth} deep, which is past `limits.depth`"
        enough = min(MAX_DEPTH, 2 * max(depth, _DEFAULT.depth))
        if enough > depth:
            message += f"; `limits: {{depth: {enough}}}` should do"
        return message

    def _exceeded(self, key: str, cause: str, used: int) -> LimitExceeded:
        """To suggest a limit, take the rest of the file to be like the part that was read."""
        size, done = self._progress
        estimate = _ROOM_TO_SPARE * used * (size + 1) // (done + 1)
        next_power_of_two = 1 << estimate.bit_length()
        enough = max(getattr(_DEFAULT, key), next_power_of_two)
        remedy = f"`limits: {{{key}: {enough}}}` should do"
        return LimitExceeded(f"{cause}, which is past `limits.{key}`; {remedy}")
