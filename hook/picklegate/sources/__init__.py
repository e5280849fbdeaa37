"""The bytes of a file, from the disk, git, Git LFS, git-annex or DVC."""
