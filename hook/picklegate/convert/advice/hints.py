"""The sentences of advice that go under a file's findings."""

import os
from collections.abc import Iterator, Sequence
from typing import Any

from picklegate.convert.advice import bytecode
from picklegate.convert.advice.kinds import Library, Reads
from picklegate.convert.advice.routes import KERAS_MODEL, is_keras_model
from picklegate.convert.advice.trials import Ruling
from picklegate.convert.masking import mask
from picklegate.core.blobs import Blob
from picklegate.core.records import Contents

_MOST_FIELDS = 6
_TOO_LONG = (
    "No conversion was tried, since that would hold up the check. `picklegate fix --convert`"
    " takes the time to try."
)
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


def about_the_file(library: Library, contents: Contents, ruling: Ruling) -> Iterator[str]:
    """What the file's kind calls for, and which line of the user's code put a name into it."""
    if ruling.needs_weights_only and library.is_saved_by_trainer:
        yield _SAVED_BY_A_TRAINER
    elif ruling.needs_weights_only:
        yield _SAVE_PLAIN_VALUES
    # Advice on converting or saving is beside the point for a file that is damaged or irregular.
    if library.advice and (library.reads is Reads.OWN_PICKLE or not contents.problems):
        yield library.advice
    names = {each.canonical for each in contents.sightings}
    if library.advice != KERAS_MODEL and any(map(is_keras_model, names)):
        yield KERAS_MODEL
    if any(each.module == "__main__" for each in contents.sightings):
        yield _IN_MAIN

    is_own_checkpoint = library.reads is Reads.ANYTHING and contents.top == "dict"
    if not is_own_checkpoint:
        return
    unwanted = names & ruling.refused_names
    if ruling.needs_weights_only:
        unwanted = names  # torch's restricted loader takes neither of those below
    if "argparse.Namespace" in unwanted:
        yield _NAMESPACE
    if "numpy._core.multiarray.scalar" in unwanted:
        yield _NUMPY_SCALAR


def about_bytecode(library: Library, value: Any, blob: Blob, contents: Contents) -> Iterator[str]:
    if not bytecode.is_in(contents):
        return
    if contents.format == "sb3-zip":
        fields = bytecode.fields_in_sb3(blob)
    else:
        fields = bytecode.fields_in_value(value)
    if fields:
        listed = ", ".join(f"`{mask(field)}`" for field in fields[:_MOST_FIELDS])
        yield f"The bytecode is in {listed}."
    if library.bytecode_advice:
        yield library.bytecode_advice


def about_giving_up(library: Library, ruling: Ruling) -> Iterator[str]:
    """For a pickle that is too long to try, point to `fix --convert` if that could clear it."""
    needs_a_pickle = library.reads in (Reads.TORCH, Reads.TORCH_OF_SAME_NAME)
    is_hopeless = library.reads is Reads.OWN_PICKLE or (needs_a_pickle and ruling.forbids_pickles)
    if ruling.leaves_no_choice and not is_hopeless:
        yield _TOO_LONG


def about_file_in_the_way(path: str, outputs: Sequence[str]) -> str:
    name = os.path.basename(path)
    if path not in outputs:
        return f"Libraries would load {name} in place of these shards."
    return (
        f"Its conversion would be called {name}, which exists. If that is an earlier one,"
        " `picklegate convert` replaces it when given `--force`."
    )
