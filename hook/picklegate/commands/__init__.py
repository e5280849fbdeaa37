"""One module a command, each with `main(parser, arguments)`, which returns the exit code."""
