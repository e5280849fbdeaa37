"""Choose the files and the policy, and give each file its verdict.

run           the steps of a check, in order: start here
project       the repository or folder, and its policy files
scope         which files; `pre_commit` and `github_event` choose for the hook and the Action
policies      which policy counts, and what a change to it means
verdicts      one file, from its source to its verdict
aliases       the same files by other ways: a checkout, DVC and links
stale         pickles that differ from the conversions beside them
review        additions for whoever reviews a change
"""
