"""`inspect`: what a file holds, and why it gets its verdict.

explain     opens each judged file again, for its pickles and the decision on each name
allowlist   whether `torch.load(weights_only=True)` takes it, and with which allowlist
decompile   fickling's Python for a pickle
render      all that as text or JSON
"""
