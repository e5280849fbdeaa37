"""Check the pickle globals in checkpoint files against a policy.

The public Python surface is `picklegate.__version__`, `picklegate.load` and `picklegate.cli.main`.
All else is private.
"""

TYPE_CHECKING = False  # importing `typing` would slow down every run
if TYPE_CHECKING:
    from os import PathLike
    from typing import Any

__version__ = "0.4.0"


def load(path: "str | PathLike[str]", framework: str = "pt") -> "Any":
    """The tree that `picklegate convert` wrote as NAME.safetensors and NAME.json; name either.

    Tensors are torch's for "pt" and numpy's for "np". Objects come back as `SimpleNamespace`, and
    nothing that the files name is imported. A damaged or mismatched pair raises ValueError.
    """
    from importlib import import_module

    # By name, as every layer may import this module for its version.
    return import_module("picklegate.convert.restore").load_pair(path, framework)
