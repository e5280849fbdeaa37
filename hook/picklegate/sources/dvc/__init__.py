"""Files that DVC keeps outside git: what its pointers say, and where the content is."""
