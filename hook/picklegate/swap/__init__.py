"""Changing the work tree and the index for `fix`, and putting them back for `fix --undo`."""
