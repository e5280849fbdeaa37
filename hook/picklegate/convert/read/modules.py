"""Take a whole `nn.Module` apart as its `state_dict()` would, by torch's default rules."""

import re
from typing import Any, NamedTuple

from picklegate.convert.read.refusals import NoEquivalent
from picklegate.convert.read.values import Pairs, as_mapping, as_sequence, attributes, is_module
from picklegate.core.opcodes.values import Node

# The attributes with which `nn.Module` and the recurrent layers keep their books.
_INTERNALS = re.compile(
    r"training|_parameters|_buffers|_modules|_non_persistent_buffers_set|_\w*hooks?(_\w+)?"
    r"|_(flat|all)_weight\w+"
)
# Weight norm, spectral norm and pruning work `weight` out from `weight_g` or `weight_orig`.
_SOURCE_SUFFIXES = ("_g", "_orig")


class Module(NamedTuple):
    entries: Pairs  # the parameters, buffers and submodules that its state dict has
    rebuilt: dict[str, Any]  # the tensors that it leaves out, and that the model makes again
    others: dict[str, Any]  # the attributes that it leaves out, and that may matter


def take_apart(node: Node) -> Module:
    if ".quantized." in node.kind:
        raise NoEquivalent("a quantized module; export it to ONNX, or save the float model")
    fields = attributes(node)
    non_persistent = as_sequence(fields.get("_non_persistent_buffers_set")) or []
    module = Module(entries=[], rebuilt={}, others={})
    for group in ("_parameters", "_buffers", "_modules"):
        for name, item in as_mapping(fields[group]) or ():
            if item is None:
                continue
            if name in non_persistent:
                module.rebuilt[name] = item
            else:
                module.entries.append((name, item))

    saved = {name for name, _ in module.entries if isinstance(name, str)}
    # Torch's own modules keep their constructor's arguments, such as `in_features`, as attributes.
    is_torchs_own = node.kind.startswith("torch.nn.")
    for name, item in fields.items():
        if _INTERNALS.fullmatch(name) or (is_torchs_own and _is_setting(item)):
            continue
        if any(name + suffix in saved for suffix in _SOURCE_SUFFIXES):
            module.rebuilt[name] = item
        else:
            module.others[name] = item
    return module


def has_state(node: Node) -> bool:
    """Whether a module, or any module in it, has a parameter or a buffer."""
    seen = {node}
    waiting = [node]
    while waiting:
        for _, item in take_apart(waiting.pop()).entries:
            if not is_module(item):
                return True
            if item not in seen:
                seen.add(item)
                waiting.append(item)
    return False


def settings(node: Node) -> Pairs:
    """The attributes and submodules of a module that has no state."""
    fields = attributes(node)
    own = [(name, item) for name, item in fields.items() if not _INTERNALS.fullmatch(name)]
    return [*own, *(as_mapping(fields["_modules"]) or ())]


def _is_setting(value: Any) -> bool:
    """Whether a value is neither an object nor a list or tuple of some."""
    if type(value) is tuple:
        parts = value
    elif isinstance(value, Node):
        parts = (value, *value.items)
    else:
        return True
    return all(part.kind == "list" for part in parts if isinstance(part, Node))
