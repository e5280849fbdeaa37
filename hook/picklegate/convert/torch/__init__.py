"""A checkpoint as a torch file that loads with `weights_only=True`."""
