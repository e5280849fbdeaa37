"""Keep secrets out of converted files, without mistaking a tokenizer's tokens for them."""

import re

from picklegate.core.hub_tokens import TOKEN_IN_TEXT

_HUB_TOKEN = re.compile(TOKEN_IN_TEXT)
_CREDENTIAL_KEY = re.compile(
    r"((hub|hf|auth|access|api|bearer|refresh|github|wandb)[_.-]?token|secret|password"
    r"|(api|secret|access)[_.-]?key)$",
    re.IGNORECASE,
)
_TOKEN_KEY = re.compile(r"(^|[_.-])token$", re.IGNORECASE)
_SPECIAL_TOKEN = re.compile(r"<.*>|\[.*\]|.{1,3}", re.DOTALL)  # `<pad>`, `[CLS]`, `##`
_RANDOM_LOOKING = re.compile(r"(?=.*\d)[\w.+/=-]{12,}", re.ASCII)


def mask(text: str, key: str = "", *, in_training_arguments: bool = False) -> str:
    """Replace the whole text if the key that it lies under marks a secret, else any Hub token."""
    if text and _is_secret(text, key, in_training_arguments=in_training_arguments):
        return f"<{key.upper()}>"
    return _HUB_TOKEN.sub("<HUB_TOKEN>", text)


def _is_secret(text: str, key: str, *, in_training_arguments: bool) -> bool:
    if _CREDENTIAL_KEY.search(key):
        return True
    # Any other `*_token` is as likely to be a tokenizer's.
    if not _TOKEN_KEY.search(key) or _SPECIAL_TOKEN.fullmatch(text):
        return False
    return in_training_arguments or bool(_RANDOM_LOOKING.fullmatch(text))
