"""Which files to judge, and by which policy."""
