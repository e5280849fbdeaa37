# FORWARD
from picklegate.sources import view
from picklegate.sources.git import Listing, Repository
from picklegate.sources.view import is_attributes_file as is_attributes_file
from picklegate.sources.view import may_fetch as may_fetch


class GitView(view.GitView):
    def __init__(self, repository: Repository, _: object, commit: str | None = None) -> None:
        super().__init__(repository, commit)
        self.listing: Listing = {}
