"""Where a file's bytes come from: the disk, git's objects, Git LFS or git-annex."""
