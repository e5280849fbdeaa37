"""The names under which trainers save the state that they resume from."""

import re

from picklegate.convert.advice.kinds import Subject

# A folder is a checkpoint to resume from if it has one of these pickles, or one of these signs.
_MAIN_PICKLES = (
    "optimizer.pt",  # the Trainer
    "optimizer.bin",  # accelerate
    "random_states_0.pkl",  # accelerate, even without an optimizer
)
_OTHER_SIGNS = (
    "optimizer_0",  # FSDP's folder of shards
    "latest",  # DeepSpeed's note of which folder holds its state
)
# The pickles that come with those. A number counts processes, optimizers or models.
_OTHER_PICKLES = re.compile(
    r"(optimizer_\d+|scheduler(_\d+)?)\.(pt|bin)|rng_state(_\d+)?\.pth"
    r"|random_states_\d+\.pkl|.*_(optim|model)_states\.pt|pytorch_model_fsdp(_\d+)?\.bin"
)
# So do these, but people also use such names for files of their own, such as a feature scaler.
_COMMON_NAMES = re.compile(r"(scaler|sampler)(_\d+)?\.(pt|bin)")


def is_resume_state(subject: Subject) -> bool:
    if _COMMON_NAMES.fullmatch(subject.name):
        return lies_beside_resume_state(subject) or subject.has("trainer_state.json")
    return subject.name in _MAIN_PICKLES or _OTHER_PICKLES.fullmatch(subject.name) is not None


def lies_beside_resume_state(subject: Subject) -> bool:
    return any(subject.has(name) for name in (*_MAIN_PICKLES, *_OTHER_SIGNS))
