"""The bytes of a file, from the disk, git, Git LFS, git-annex or DVC.

The question for every module here is: are these the bytes that a user will load? Each opens with
what it promises. Start at `view`, which is the interface that the gate sees.
"""
