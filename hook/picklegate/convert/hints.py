"""The sentences of advice that go under a file's findings."""

import re
from collections.abc import Collection, Iterator

from picklegate.convert.libraries import Library, Reads
from picklegate.convert.routes import KERAS_MODEL, is_keras_model
from picklegate.core.names import canonical
from picklegate.results import Verdict

_SAVE_PLAIN_VALUES = (
    "To mend it for good, have the code that saves it store only tensors and plain Python values,"
    " at the default `pickle_protocol`."
)
_SAVED_BY_A_TRAINER = (
    "A trainer saves this file the same way each time, so each new one will be refused too."
)
_IN_MAIN = (
    "A name in `__main__` means whichever script is running, so the file loads only from the one"
    " that saved it. Move the class into a module, import it, and save again."
)
_NAMESPACE = (
    'To stop it at the source, save the arguments as a dict: `"args": vars(args)` in place of'
    ' `"args": args`.'
)
_NUMPY_SCALAR = (
    "numpy scalars come from calls such as `np.mean`. To stop them at the source, save Python's"
    ' own numbers: `"loss": float(loss)` in place of `"loss": loss`.'
)

_BYTECODE_HELPER = r"cloudpickle\.[\w.]*_(make_(function|skel)|fill_function|builtin_type)"


def hints_for(
    verdict: Verdict, library: Library, *, is_own: bool, is_in_git: bool
) -> Iterator[str]:
    """Of a stranger's file, which is not `is_own`, nothing is said about the code that saves it."""
    contents = verdict.contents
    # Advice on converting or saving is beside the point if a file is damaged or irregular.
    is_advisable = library.reads is Reads.OWN_PICKLE or not contents.problems
    if library.advice and is_advisable:
        yield library.advice
    if not is_own:
        return

    names = {each.canonical for each in contents.sightings}
    needs_weights_only = any(finding.rule == "weights-only" for finding in verdict.findings)
    if needs_weights_only and library.is_saved_by_trainer:
        yield _SAVED_BY_A_TRAINER
    elif needs_weights_only:
        yield _SAVE_PLAIN_VALUES
    if library.how_to_avoid_bytecode and any(re.search(_BYTECODE_HELPER, name) for name in names):
        yield library.how_to_avoid_bytecode
    if library.how_to_save and is_advisable:
        # Ignoring a file has no effect once it is staged. Git has none of DVC's outputs.
        may_be_staged = is_in_git and not verdict.dvc_pointer
        untrack = ", take it out of git with `git rm --cached`" if may_be_staged else ""
        yield library.how_to_save.replace(".gitignore", ".gitignore" + untrack)
    if library.how_to_save != KERAS_MODEL and any(map(is_keras_model, names)):
        yield KERAS_MODEL
    if any(each.module == "__main__" for each in contents.sightings):
        yield _IN_MAIN

    is_own_checkpoint = library.reads is Reads.ANYTHING and contents.top == "dict"
    if not is_own_checkpoint:
        return
    # torch's restricted loader takes neither of these two, whatever the policy allows.
    unwanted = names if needs_weights_only else names.intersection(refused_names(verdict))
    if "argparse.Namespace" in unwanted:
        yield _NAMESPACE
    if "numpy._core.multiarray.scalar" in unwanted:
        yield _NUMPY_SCALAR


def refused_names(verdict: Verdict) -> Collection[str]:
    # torch objects to some uses of names that a plain torch file has too, such as OrderedDict.
    findings = [each for each in verdict.findings if each.rule != "weights-only"]
    return frozenset(canonical(each.name, python2=True) for each in findings if each.name)
