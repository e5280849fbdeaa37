"""Replace pickles in a git repository with their conversions, so that nothing can be lost."""
