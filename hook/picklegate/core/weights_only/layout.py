# FORWARD
from picklegate.core.records import Contents
from picklegate.core.weights_only.objections import TORCH_FORMATS


def is_torch_file(contents: Contents) -> bool:
    return contents.format in TORCH_FORMATS
