"""Finishing a pickle of more than a thousand opcodes, quickly and in little memory.

Contract: a file gets the verdict that it would if the machine took one opcode at a time. The one
exception is that a pickle which names nothing is only skimmed, so it may be damaged in ways that
go unnoticed. Tests compare the two ways on generated pickles.

Four things make it cheap, and each works without the others:

- skim.py steps over a whole pickle that names nothing, without a stack;
- `_skip_literals` steps over a long run of strings or numbers, such as a vocabulary;
- quick.py carries out the commonest opcodes in one loop;
- memory.py forgets old plain data, and holds what remains to the budget.

Whatever none of them can deal with, the machine carries out itself.
"""

from picklegate.core.budget import QUICK_OPCODE
from picklegate.core.errors import Damaged
from picklegate.core.opcodes import skim
from picklegate.core.opcodes.machine import Machine
from picklegate.core.opcodes.memory import MemoryWatch
from picklegate.core.opcodes.quick import QuickLoop
from picklegate.core.opcodes.values import DROPPED, FORGOTTEN

QUICK_BATCH = 4000  # opcodes
_MOST_MACHINE_STEPS = 64  # between two tries of the quick loop
_LITERALS_PER_OPCODE = 8  # so many are skipped for the memory that one opcode can take


def finish(machine: Machine, *, may_skim: bool) -> None:
    """Read on until STOP."""
    if may_skim and _skim_to_the_end(machine):
        return

    machine.memo_matters = True  # the quick loop does not say whether it fetched anything
    memory = MemoryWatch(machine)
    quick_loop = QuickLoop(machine)
    steps = 1
    while not machine.step(steps):
        skipped = _skip_literals(machine, memory)
        quick_steps = quick_loop.run(QUICK_BATCH)
        machine.budget.spend_work(quick_steps * QUICK_OPCODE)
        memory.after(steps + quick_steps + skipped // _LITERALS_PER_OPCODE)

        # The quick loop can do nothing near a frame's end, and little in protocol 0. So each time
        # that it is tried in vain, the machine goes on for twice as long.
        steps = min(2 * steps, _MOST_MACHINE_STEPS)
        if quick_steps:
            steps = 1


def _skim_to_the_end(machine: Machine) -> bool:
    """A pickle that names nothing can do nothing, so its stack need not be followed."""
    if machine.record.recently_named or machine.keep_values:
        return False
    ahead = machine.cursor.fork()
    try:
        names_nothing = skim.skim(ahead, machine.budget)
    except Damaged:
        machine.offset = ahead.opcode_start
        machine.cursor.catch_up(ahead)
        raise
    if names_nothing:
        machine.cursor.catch_up(ahead)
        machine.stack = [DROPPED]
    return names_nothing


def _skip_literals(machine: Machine, memory: MemoryWatch) -> int:
    """Push a placeholder for each of the strings and numbers that come next. Returns how many."""
    is_likely = machine.had_long_batch
    machine.had_long_batch = False
    if not is_likely or machine.keep_values or machine.memo.sparse:
        return 0
    run = skim.skip_literals(machine.cursor)
    machine.budget.spend_work(2 * run.pushed)
    machine.stack += [FORGOTTEN] * run.pushed
    memory.memoize_forgotten(run.memoized)
    return run.pushed
