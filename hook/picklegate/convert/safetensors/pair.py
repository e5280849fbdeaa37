# FORWARD
import os

from picklegate.convert.restore import HEADER_KEY as HEADER_KEY

SIGNATURE_KEY = "$picklegate.fix"


def signature(model: str) -> str:
    return f"converted from {os.path.basename(model)!a}"
