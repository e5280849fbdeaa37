- id: picklegate
  name: picklegate
  description: Check the pickle globals in checkpoint files against the repository's policy.
  entry: picklegate hook
  language: python
  # Content decides, so every file is passed. git-annex keeps its files behind symbolic links.
  types: []
  types_or: [file, symlink]
  # Deleting the policy passes no names, and a pushed file may not be in the work tree.
  always_run: true
  require_serial: true
  # pre-push is opt-in, because Git LFS needs the same hook file.
  stages: [pre-commit, pre-merge-commit, manual]
  minimum_pre_commit_version: "3.2.0"
