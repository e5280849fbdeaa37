"""Each command is a function of its name, which takes a parser and returns the exit code."""
