"""From findings to the presets, entries, commands and advice that clear them."""
