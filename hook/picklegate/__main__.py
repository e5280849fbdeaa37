"""The installed command, and `python -m picklegate`."""

import gc
import os


def launch() -> None:
    """Run a command and end the process.

    A run is short, so collecting garbage often, or tidying up at exit, would only cost time.
    """
    gc.set_threshold(100_000)
    try:
        from picklegate.cli import main  # here, so that Ctrl-C is caught while it is imported

        code = main()
    except KeyboardInterrupt:
        code = 130
    os._exit(code)  # `main` has flushed its output


if __name__ == "__main__":
    launch()
