"""Finding the pickles in a file, whatever containers they lie in."""
