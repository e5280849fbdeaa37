# FORWARD: use `Policies.demands` and `Demands` in core/policy/model.py.
"""How much of each policy a file is held to.

A policy can exempt a path (`exclude`, `trust`) or demand more of it (`weights-only`, `no-pickle`).
Within one policy, an exemption wins. Between the two, the base policy wins: the repository's own
`exclude` and `trust` lift the repository's demands and never the base policy's.

For example, with `no-pickle: [release/]` in the base policy and `exclude: [release/]` in the
repository's, `release/model.pt` is still read. It fails if it holds a pickle, and is reported as
excluded if it does not.
"""

from typing import Literal, NamedTuple

from picklegate.core.policy.model import Policy, applies
from picklegate.core.policy.paths import permits, restricts

# What a policy asks of a file, from least to most. Each demand includes those before it.
#   "nothing": the file need not be read.
#   "names": its globals are judged.
#   "weights-only": if it is a torch file, torch's restricted loader must take it too.
#   "no-pickle": it may hold no pickle at all.
Demand = Literal["nothing", "names", "weights-only", "no-pickle"]

# The demands that a policy makes of certain paths, by the key of the same name.
PATH_DEMANDS: tuple[Demand, ...] = ("weights-only", "no-pickle")

Exemption = Literal["excluded", "trusted"]


class Stance(NamedTuple):
    """What one policy says about a file, before the other policy is considered."""

    demand: Demand
    exemption: Exemption | None = None


class Treatment(NamedTuple):
    """What the base policy and the repository's own policy each demand of a file."""

    base: Demand
    own: Demand
    exemption: Exemption | None = None  # the file's status if nothing is found in it
    exempted_by_base: bool = False

    @property
    def is_read(self) -> bool:
        return self.base != "nothing" or self.own != "nothing"

    @property
    def needs_weights_only(self) -> bool:
        return "weights-only" in (self.base, self.own)

    def through_link(self) -> "Treatment":
        """The treatment of a file that a link brings to this path.

        The repository's policy judges the file's names under the file's own path, so here it asks
        only what it ties to this one. If nothing is found, the link is not reported.
        """
        if self.own in PATH_DEMANDS:
            return Treatment(self.base, self.own, "excluded")
        return Treatment(self.base, "nothing", "excluded")


def treat(base: Stance, own: Stance) -> Treatment:
    """Combine what the two policies say about a file."""
    if base.exemption:
        return Treatment("nothing", "nothing", base.exemption, exempted_by_base=True)
    if own.exemption:
        return Treatment(base.demand, "nothing", own.exemption)
    return Treatment(base.demand, own.demand)


def stance(policy: Policy, path: str, *, is_base: bool, trusts: bool = False) -> Stance:
    """What a policy says about a path. `trusts` is whether its `trust` has the file's hash."""
    demand = _demand(policy, path, is_base=is_base)
    if permits(policy.exclude, path):
        return Stance(demand, "excluded")
    if trusts:
        return Stance(demand, "trusted")
    return Stance(demand)


def _demand(policy: Policy, path: str, *, is_base: bool) -> Demand:
    if restricts(policy.no_pickle, path):
        return "no-pickle"
    if restricts(policy.weights_only, path):
        return "weights-only"
    if not is_base:
        return "names"
    # Otherwise a base policy leaves the names to the repository, unless it rules some out.
    denies_here = any(applies(entry, path, restricts) for entry in policy.deny)
    if policy.strict or denies_here:
        return "names"
    return "nothing"
