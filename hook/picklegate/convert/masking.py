"""Keep secrets out of the JSON, without mistaking a tokenizer's tokens for them."""

import re

_CREDENTIAL_KEY = re.compile(
    r"((hub|hf|auth|access|api|bearer|refresh|github|wandb)[_.-]?token|secret|password"
    r"|(api|secret|access)[_.-]?key)$",
    re.IGNORECASE,
)
_TOKEN_KEY = re.compile(r"(^|[_.-])token$", re.IGNORECASE)
_SPECIAL_TOKEN = re.compile(r"<.*>|\[.*\]|.{1,3}", re.DOTALL)
_RANDOM_LOOKING = re.compile(r"(?=.*\d)[\w.+/=-]{12,}", re.ASCII)
_HUB_TOKEN = re.compile(r"\bhf_[A-Za-z0-9]{30,}")


def mask(text: str, key: str = "", in_training_arguments: bool = False) -> str:
    is_secret = bool(_CREDENTIAL_KEY.search(key))
    if _TOKEN_KEY.search(key) and not _SPECIAL_TOKEN.fullmatch(text):
        is_secret |= in_training_arguments or bool(_RANDOM_LOOKING.fullmatch(text))
    return f"<{key.upper()}>" if text and is_secret else _HUB_TOKEN.sub("<HUB_TOKEN>", text)
