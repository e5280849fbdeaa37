"""An unpickler's memo: the values that a pickle has numbered, so as to fetch them again."""

from typing import Any

from picklegate.core.errors import Damaged


class Memo:
    """Picklers number their values 0, 1, 2, and those go in a list. Any other goes in a dict."""

    def __init__(self) -> None:
        self.dense: list[Any] = []
        # The keys are the indexes in hex, since a file can choose numbers whose hashes collide.
        self.sparse: dict[str, Any] = {}

    def get(self, index: int) -> Any:
        if index < len(self.dense):
            return self.dense[index]
        if hex(index) not in self.sparse:
            raise Damaged(f"memo entry {index} is used before it is set")
        return self.sparse[hex(index)]

    def put(self, index: int, value: Any) -> None:
        if index < len(self.dense):
            self.dense[index] = value
        elif index == len(self.dense) and not self.sparse:
            self.dense.append(value)
        else:
            # From here on the list stays as long as it is, so that no index is in both.
            self.sparse[hex(index)] = value

    def put_next(self, value: Any) -> None:
        """MEMOIZE numbers a value by how many the memo holds, whatever their indexes."""
        self.put(len(self.dense) + len(self.sparse), value)
