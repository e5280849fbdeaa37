"""Runs of pickles, and the ways in which loaders go through them."""
