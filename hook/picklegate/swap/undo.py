"""`fix --undo`: putting the work tree, the index and the policy back as a run found them."""

from typing import NamedTuple

from picklegate import atomic
from picklegate.core.errors import Refused, UserError
from picklegate.policy_editing.file import PolicyFile, items_of
from picklegate.swap import attributes
from picklegate.swap.index import Index
from picklegate.swap.originals import ChangedFile, Originals, RunRecord, copier, sha256_of
from picklegate.swap.transaction import Transaction


class Undoing(NamedTuple):
    """How each file of a run is to be put back."""

    files: list[ChangedFile]  # these become exactly what they were, and are not so yet
    edited_policy: PolicyFile | None  # edited since the run, so it only loses the run's patterns

    @property
    def changes_nothing(self) -> bool:
        return not self.files and self.edited_policy is None

    @property
    def old_weights(self) -> list[str]:
        """The safetensors files that come back, which the run replaced with a newer pickle's."""
        return [
            changed.path
            for changed in self.files
            if changed.path.endswith(".safetensors")
            and changed.sha256_before not in (None, changed.sha256_after)
        ]


def plan_undo(run: RunRecord, pending: Transaction) -> Undoing:
    """Nothing is overwritten or deleted but what the run itself wrote, so nothing is lost."""
    files = []
    edited_policy = None
    for changed in run.files:
        pending.watch(changed.path)
        present = sha256_of(pending.location(changed.path))
        if present == changed.sha256_before and _is_staged_as_before(changed, pending.index):
            continue
        if present in (changed.sha256_after, changed.sha256_before, None):
            files.append(changed)
        elif changed.path == run.policy_path:
            edited_policy = _without_patterns(run, pending)
        elif changed.path != attributes.FILE_NAME:  # a spare line there does no harm
            raise Refused(
                f"{changed.path} has changed since that run, so nothing was put back;"
                " undo any later run first, or move the file away"
            )
    return Undoing(files, edited_policy)


def draft_undo(undoing: Undoing, originals: Originals, pending: Transaction) -> None:
    for changed in undoing.files:
        _draft_file(changed, originals, pending)
        entry = changed.entry_before
        # Git prunes what was staged and never committed. Then the restored file is staged anew.
        if entry is None or pending.index.has_object(entry.id):
            pending.stage_as(changed.path, entry)
    policy = undoing.edited_policy
    if policy:
        pending.write(policy.policy.source, policy.encoded())


def _is_staged_as_before(changed: ChangedFile, index: Index) -> bool:
    before = changed.entry_before
    now = index.staged_entry(changed.path)
    if before and now and before != now:
        return not index.has_object(before.id)  # git has pruned it, so it cannot come back
    return before == now


def _draft_file(changed: ChangedFile, originals: Originals, pending: Transaction) -> None:
    if changed.sha256_before is None:
        pending.delete(changed.path)
        return
    if changed.sha256_before == changed.sha256_after:
        return  # the run wrote it again just as it was, and kept no copy
    kept = originals.location_of(changed.sha256_before)
    if sha256_of(kept) != changed.sha256_before:
        raise UserError(
            f"the kept copy of {changed.path} is missing or damaged, so nothing was put back;"
            f" it should be {kept}"
        )
    written = pending.name_beside(changed.path)
    atomic.write_files({written: copier(kept)}, mode=changed.permissions_before)
    pending.replace(changed.path, written)


def _without_patterns(run: RunRecord, pending: Transaction) -> PolicyFile | None:
    """The policy less the patterns that the run added, or None if it has none of them left."""
    file = PolicyFile(pending.location(run.policy_path), run.policy_path)
    positions = {}
    for key, added in run.patterns.items():
        listed = items_of(file.policy, key)
        positions[key] = [position for position, pattern in enumerate(listed) if pattern in added]
    if not any(positions.values()):
        return None
    file.remove(positions)
    return file
