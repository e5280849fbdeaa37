"""Why a single value cannot be converted, and what to do with it instead."""

import struct
from typing import Any

from picklegate.convert.advice.routes import route_for
from picklegate.core.opcodes.values import Global, Node, is_kind

# The readers take a value apart as its library would have pickled it, without checking each step.
# A value of any other shape raises one of these.
MALFORMED = (
    ValueError,
    TypeError,
    LookupError,
    AttributeError,
    ArithmeticError,
    RecursionError,
    struct.error,
)

_ANY_ROUTE = "Save it in its library's own format, or as plain values."


class NoEquivalent(Exception):
    """A value has no form in the output. The message completes "it is ..."."""


def no_equivalent(value: Any) -> NoEquivalent:
    """The refusal of a global or an object, with its library's own way to save it."""
    if isinstance(value, Global):
        return NoEquivalent(f"a reference to {value.dotted}; store its name as text instead")
    if not isinstance(value, Node) or not isinstance(value.maker, Global):
        return NoEquivalent("a value that only its loader can work out")
    match value.kind, value.args:
        case "torch._tensor._rebuild_from_type_v2", (_, Global() as subclass, *_):
            return NoEquivalent(
                f"a tensor that only its class can read ({subclass.dotted});"
                " keep this file, or save the weights before they are quantized or sharded"
            )
    route = route_for(value.kind)
    if route is None and is_estimator(value):
        route = route_for("sklearn.")
    advice = (route or _ANY_ROUTE).removesuffix(".")
    return NoEquivalent(f"an object made by {value.maker.dotted}. {advice}")


def is_estimator(node: Node) -> bool:
    """Whether an object's class, in whichever package, derives from scikit-learn's."""
    dicts = (state for state in node.states if is_kind(state, "dict"))
    return any("_sklearn_version" in state.fields() for state in dicts)
