"""A git repository: running git, and reading what it records."""
