"""Where a file lives, which decides what advice can work for it."""

import glob
import os
from typing import Literal, NamedTuple

from picklegate.convert.offers import Offer
from picklegate.gate.project import Project
from picklegate.results import Verdict
from picklegate.shell import Shell
from picklegate.sources import disk, hub_cache

_PACKAGE_FOLDERS = ("site-packages", "dist-packages")


class Home(NamedTuple):
    kind: Literal[
        "own",  # the user's repository or folder
        "dvc",  # the user's too, but DVC keeps it, and git must not
        "venv",  # an installed package, which the next install would put back as it was
        "hub-cache",  # huggingface_hub's own folder, where nothing else may write
        "stranger",  # anything under `--no-policy`
    ]
    folder: str = ""  # the path of the installed packages, or of the cache's snapshot
    name: str = ""  # of the Hub repository, without its owner

    @property
    def is_own(self) -> bool:
        """Whether the user can change the code that saves the file."""
        return self.kind in ("own", "dvc")


def home_of(project: Project, file: Verdict) -> Home:
    folder = os.path.realpath(os.path.dirname(project.location(file.path)))
    if cached := hub_cache.repository_folder(folder):
        top_folders = os.path.relpath(folder, cached).split(os.sep)[:2]  # snapshots/COMMIT
        snapshot = project.path_of(os.path.join(cached, *top_folders))
        return Home("hub-cache", snapshot, name=cached.rpartition("--")[2])
    if project.no_policy:
        return Home("stranger")
    if packages := installed_in(file.path):
        return Home("venv", packages)
    if file.dvc_pointer:
        return Home("dvc")
    return Home("own")


def may_edit_policy(project: Project) -> bool:
    """Under `--no-policy` an edit would not count, and in the Hub's cache it does not belong."""
    folder = os.path.dirname(project.location(project.policy_names[0]))
    return not project.no_policy and not _is_in_the_cache(folder)


def installed_in(path: str) -> str | None:
    """The folder of installed packages that a file lies in, as in a committed venv."""
    parts = path.split("/")
    for position, part in enumerate(parts[:-1]):
        if part in _PACKAGE_FOLDERS and disk.is_inside(path):
            return "/".join(parts[: position + 1])
    return None


def convert_command(project: Project, shell: Shell, offer: Offer, home: Home) -> str:
    """The `picklegate convert` for an offer. It writes beside the file, unless that is cached."""
    spell = shell.argument
    if home.kind != "hub-cache":
        words = offer.words(spell)
    elif offer.is_drop_in:
        # A library loads a whole folder, so the whole folder is copied.
        copy = outside_the_cache(project, f"{home.name}-converted")
        words = ["convert", spell(home.folder), "-o", spell(copy)]
    else:
        name = os.path.basename(offer.outputs[0])
        if len(offer.inputs) > 1:
            name = f"{home.name}-converted"  # Shards go into a folder.
        copy = outside_the_cache(project, name)
        settings = offer.settings._replace(output=copy, force=False)
        words = offer._replace(settings=settings, outputs=(copy,)).words(spell)

    for option, path in project.policy_options():
        if option == "--no-policy":
            words.append(option)
        elif option == "--policy" and path:
            words += [option, spell(path)]
    return shell.picklegate(*words)


def outside_the_cache(project: Project, name: str) -> str:
    """A free path for a copy: in the user's folder or, if that is the Hub's cache, at home."""
    folder = os.getcwd()
    if _is_in_the_cache(folder):
        folder = os.path.expanduser("~")
    while os.path.lexists(os.path.join(folder, name)):
        name = f"new-{name}"
    return project.path_of(os.path.join(folder, name))


def _is_in_the_cache(folder: str) -> bool:
    """Whether a folder lies in a cached repository, or is the cache's top and no git repository."""
    if hub_cache.repository_folder(folder):
        return True
    children = glob.glob(os.path.join(glob.escape(folder), "*--*"))
    has_repositories = any(map(hub_cache.repository_folder, children))
    return has_repositories and not os.path.exists(os.path.join(folder, ".git"))
