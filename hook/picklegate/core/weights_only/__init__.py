"""Whether `torch.load(weights_only=True)` takes a file, and what it objects to if not."""
