"""What `exclude`, `trust`, `no-pickle` and a base policy mean for one file."""

from typing import Literal, NamedTuple

from picklegate.core.policy.match import applies
from picklegate.core.policy.model import Policy
from picklegate.core.policy.patterns import matches

# How much of a policy a file is held to.
Demand = Literal["nothing", "names", "no-pickle"]


class Stance(NamedTuple):
    """What one policy says about a file."""

    excludes: bool = False
    trusts: bool = False
    forbids_pickles: bool = False
    restricts: bool = False  # it is strict, or denies some name here


class Treatment(NamedTuple):
    base: Demand
    own: Demand
    exemption: Literal["excluded", "trusted"] | None = None  # its result, if nothing is found
    exempted_by_base: bool = False

    @property
    def is_read(self) -> bool:
        return self.base != "nothing" or self.own != "nothing"


def treat(base: Stance, own: Stance) -> Treatment:
    """Only a base policy's own `exclude` and `trust` come before its demands."""
    if base.excludes or base.trusts:
        return Treatment("nothing", "nothing", "excluded" if base.excludes else "trusted", True)
    floor: Demand = (
        "no-pickle" if base.forbids_pickles else "names" if base.restricts else "nothing"
    )
    if own.excludes or own.trusts:
        return Treatment(floor, "nothing", "excluded" if own.excludes else "trusted")
    return Treatment(floor, "no-pickle" if own.forbids_pickles else "names")


def stance(policy: Policy, path: str, *, is_base: bool, trusts: bool = False) -> Stance:
    restricts = is_base and (policy.strict or any(applies(each, path) for each in policy.deny))
    return Stance(matches(policy.exclude, path), trusts, matches(policy.no_pickle, path), restricts)
