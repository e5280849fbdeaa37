# FORWARD
from picklegate.sources import git


def Objects(repository: git.Repository) -> git.Objects:
    return repository.objects
