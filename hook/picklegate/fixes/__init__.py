"""From findings to advice, policy fragments and commands."""
