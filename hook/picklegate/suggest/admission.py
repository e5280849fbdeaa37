"""Decide how the policy could allow each name that it refuses, and whether `fix` may do so.

`fix` adds a preset or an entry by itself, except in three cases. There the report prints an
`allow` command for a person to run:

    dangerous        a library's own class that can run code, such as a scipy distribution
    called-function  a function that is called, from a library whose pickles never call it, or
                     with the name of a dangerous one that its package may have imported
    expired          the name had an entry, and whoever wrote that meant it to end

Some names get no entry at all: other dangerous ones, those that a policy cannot spell, and those
whose package imitates a known one.
"""

import fnmatch
import posixpath
import sys
from datetime import date, timedelta
from typing import Literal, NamedTuple

from picklegate.core.danger import (
    is_imported_danger,
    is_library_class,
    is_library_method,
    is_plain_value,
)
from picklegate.core.names import is_listable
from picklegate.core.policy.match import Policies, wildcard_allows, wildcards_over
from picklegate.core.policy.model import Entry, cite, days_left
from picklegate.core.policy.patterns import matches
from picklegate.core.records import Finding
from picklegate.core.sightings import Sighting
from picklegate.gate.project import Project
from picklegate.policy_editing.patterns import lasting_pattern
from picklegate.results import FileResult
from picklegate.suggest import advice
from picklegate.suggest.evidence import Evidence
from picklegate.suggest.look_alikes import LookAlikes
from picklegate.suggest.origins import Origins
from picklegate.suggest.presets import choose_presets, has_preset, package_of, presets_for

Doubt = Literal["dangerous", "called-function", "expired"]

# Tracing numbers an archive's classes anew each time (`___torch_mangle_7`), so no exact name lasts.
TORCHSCRIPT_CLASSES = "__torch__.*"

# File names that a library chooses, in whichever folder a run is told to write to.
_FIXED_FILE_NAMES = (
    # transformers, PEFT, diffusers and accelerate
    "training_args.bin",
    "pytorch_model*.bin",
    "adapter_model.bin",
    "diffusion_pytorch_model*.bin",
    "optimizer.pt",
    "optimizer.bin",
    "scheduler.pt",
    "scheduler.bin",
    "custom_checkpoint_*.pkl",
    # DeepSpeed and Megatron
    "*_model_states.pt",
    "*_optim_states.pt",
    "model_optim_rng.pt",
    # Lightning, SetFit, MLflow and fastai
    "last.ckpt",
    "model_head.pkl",
    "python_model.pkl",
    "export.pkl",
)


class Admission(NamedTuple):
    """How the policy could allow one name in one file."""

    entry: Entry | None  # None: it should not
    preset: str | None = None  # one that has the name, and is preferred to the entry
    doubt: Doubt | None = None  # why `fix` leaves the decision to a person
    remarks: tuple[str, ...] = ()  # what the report should add about the name

    @property
    def is_automatic(self) -> bool:
        return self.entry is not None and self.doubt is None


_NO_ENTRY = Admission(None)


class Admitter:
    """Makes those decisions for the files of one report."""

    def __init__(self, project: Project, policies: Policies) -> None:
        self._policies = policies
        self._origins = Origins(project)
        self._look_alikes = LookAlikes(policies)

    def admissions(self, file: FileResult, evidence: Evidence) -> dict[Finding, Admission]:
        """Decide for each of a file's findings."""
        presets = choose_presets(file.findings, evidence)
        return {
            finding: self._admission(file.path, finding, evidence, presets.get(finding))
            for finding in file.findings
        }

    def _admission(
        self, path: str, finding: Finding, evidence: Evidence, preset: str | None
    ) -> Admission:
        sightings = evidence.sightings_of(finding)
        if not sightings or finding.from_base or not is_listable(sightings[0].dotted):
            return _NO_ENTRY

        is_called = evidence.is_called(finding)
        if finding.rule == "dangerous":
            admission = _dangerous_name(path, sightings[0], is_called=is_called)
        elif finding.rule != "not-allowed":
            admission = _NO_ENTRY
        elif preset:
            admission = Admission(_entry_for(sightings[0].dotted, path), preset)
        elif evidence.is_torchscript and _is_torchscript_class(sightings[0]):
            admission = Admission(_entry_for(TORCHSCRIPT_CLASSES, path))
        else:
            admission = self._unknown_name(path, sightings[0], is_called=is_called)
        return self._heed_expiry(admission, path, finding, sightings[0])

    def _unknown_name(self, path: str, sighting: Sighting, *, is_called: bool) -> Admission:
        """Decide for a name that is not dangerous and that no preset is offered for."""
        name = sighting.dotted
        entry = _entry_for(name, path)
        remarks = []

        origin = self._origins.find(name)
        if origin:
            remarks.append(f"yours, defined in {origin.path}:{origin.line}")
            fixed_name = _fixed_name(path)
            if origin.is_class and fixed_name:
                entry = Entry(name, (f"**/{fixed_name}",))
        elif imitated := self._look_alikes.imitated_package(name):
            return Admission(None, remarks=(advice.looks_like(imitated),))

        if not is_called:
            return Admission(entry, remarks=tuple(remarks))
        may_be_imported = origin is None and is_imported_danger(sighting.name)
        if may_be_imported or _is_library_function(sighting.canonical):
            remarks.append(advice.CALLS_LIBRARY_FUNCTION)
            return Admission(entry, doubt="called-function", remarks=tuple(remarks))
        if origin or is_plain_value(sighting.canonical):
            remarks.append(advice.CALLS_KNOWN_NAME)
        else:
            remarks.append(advice.CALLS_UNKNOWN_NAME)
        return Admission(entry, remarks=tuple(remarks))

    def _heed_expiry(
        self, admission: Admission, path: str, finding: Finding, sighting: Sighting
    ) -> Admission:
        """Where an addition would take the place of an expired entry, renew that instead."""
        if admission.entry is None:
            return admission
        is_dangerous = admission.doubt == "dangerous"
        for old in self._expired_entries(sighting, is_dangerous=is_dangerous):
            if not old.paths or matches(old.paths, path):
                renewed = Entry(old.name, old.paths, old.reason)
            elif any(matches(admission.entry.paths, pattern) for pattern in old.paths):
                # It is for `checkpoint-1/`, say, and the new entry is for `checkpoint-*/`.
                renewed = admission.entry
            else:
                continue
            remarks = admission.remarks
            if str(old.expires) not in finding.detail:
                remarks = (f"the entry at {cite(old)} expired on {old.expires}", *remarks)
            expires = date.today() + timedelta(advice.RENEWAL_DAYS)
            return Admission(renewed._replace(expires=expires), doubt="expired", remarks=remarks)
        return admission

    def _expired_entries(self, sighting: Sighting, *, is_dangerous: bool) -> list[Entry]:
        """The expired entries that used to allow a name somewhere."""
        names = [sighting.canonical, *wildcards_over(sighting.canonical)]
        expired = []
        for entry in self._policies.allow.named(names):
            if entry.name.endswith("*"):
                used_to_allow = not is_dangerous and wildcard_allows(entry, sighting)
            else:
                used_to_allow = not is_dangerous or bool(entry.paths and entry.reason)
            if used_to_allow and days_left(entry) < 0:
                expired.append(entry)
        return expired


def _entry_for(name: str, path: str) -> Entry:
    return Entry(name, (lasting_pattern(path),))


def _dangerous_name(path: str, sighting: Sighting, *, is_called: bool) -> Admission:
    """Offer an entry for what a library's ordinary objects hold: its classes and their methods."""
    is_stored_method = "bound" in sighting.uses and not is_called
    if is_stored_method:
        is_ordinary_part = is_library_method(sighting.dotted)
    else:
        is_ordinary_part = is_library_class(sighting.module, sighting.name)
    if not is_ordinary_part:
        return _NO_ENTRY
    entry = Entry(sighting.dotted, (lasting_pattern(path),), advice.REVIEWED)
    return Admission(entry, doubt="dangerous")


def _is_torchscript_class(sighting: Sighting) -> bool:
    is_in_package = TORCHSCRIPT_CLASSES in wildcards_over(sighting.dotted)
    return is_in_package and wildcard_allows(Entry(TORCHSCRIPT_CLASSES), sighting)


def _fixed_name(path: str) -> str | None:
    """The pattern in `_FIXED_FILE_NAMES` that a file's name matches."""
    file_name = posixpath.basename(path)
    for pattern in _FIXED_FILE_NAMES:
        if fnmatch.fnmatchcase(file_name, pattern):
            return pattern
    return None


def _is_library_function(name: str) -> bool:
    """Whether a name is a function that no preset has, from a library whose pickles we know.

    Nothing is imported to find out, so a function is told from a class by its lower-case name.
    """
    is_spelled_as_function = name.rpartition(".")[2].lstrip("_")[:1].islower()
    if not is_spelled_as_function or is_plain_value(name) or presets_for(name):
        return False
    package = package_of(name)
    return package in sys.stdlib_module_names or has_preset(package)
