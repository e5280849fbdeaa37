"""Bytes and a policy in, findings out. Nothing here starts a process, connects or prints."""
