"""A progress bar of bytes on standard error, shown on a terminal only."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def progress(label: str, total: int | None = None) -> Iterator[Callable[[int], object]]:
    """Yields the function to call with each count of bytes done."""
    if not sys.stderr.isatty():
        yield lambda count: None
        return
    import shutil

    from tqdm import tqdm

    # tqdm shows nothing on a terminal that reports no size, as some editors' and CI's do.
    columns = shutil.get_terminal_size().columns or 80
    with tqdm(
        desc=label, total=total, unit="B", unit_scale=True, leave=False, ncols=columns, nrows=24
    ) as bar:
        yield bar.update
