"""Changing the text of a policy file, and making patterns from paths."""
