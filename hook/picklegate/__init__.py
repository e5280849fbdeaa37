"""Check the pickle globals in checkpoint files against a policy.

The public Python surface is `picklegate.__version__` and `picklegate.cli.main`.
All else is private.
"""

__version__ = "0.1.0"
