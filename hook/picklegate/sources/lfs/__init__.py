"""Reading Git LFS objects from their server. Imported only when the user asks to fetch."""
