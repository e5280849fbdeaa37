"""Known failures, split by whose fault they are."""


class UserError(Exception):
    """The command cannot run: usage, policy or git. Each argument is a line of the message."""


class Unreadable(Exception):
    """A file cannot be read to its end."""


class Damaged(Unreadable):
    """The bytes are not what their format requires."""


class Irregular(Damaged):
    """The bytes are not as ordinary writers write them, and loaders may read them differently."""


class LimitExceeded(Unreadable):
    """Reading on would cost more than the limits allow."""


class NotAFile(Exception):
    """Git records a link or a submodule here, which has no content to judge."""


class ContentMissing(Exception):
    """Git records the file, but its bytes are not on this machine."""

    def __init__(self, message: str, fetch: tuple[str, ...] = ()) -> None:
        super().__init__(message)
        self.fetch = fetch  # the words of a command that gets them


class FetchFailed(ContentMissing):
    """The bytes were asked for and did not come."""


class Refused(Exception):
    """A conversion would lose something. Each argument is a line of the message."""
