"""Reading content from a Git LFS server."""
