"""Run the Action's command in this process, on a push. tests/end_to_end runs action.yml itself."""

import json
import os
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from tests.support import git, picklegate, write


class Step(NamedTuple):
    code: int
    log: str
    outputs: dict
    summary: str


def act(before, **inputs):
    runner = Path("../runner").resolve()
    write(runner / "event", json.dumps({"before": before}))
    write(runner / "output", "")
    write(runner / "summary", "")
    variables = {
        "GITHUB_ACTIONS": "true",
        "GITHUB_EVENT_NAME": "push",
        "GITHUB_SHA": git("rev-parse", "HEAD"),
        "GITHUB_EVENT_PATH": str(runner / "event"),
        "GITHUB_OUTPUT": str(runner / "output"),
        "GITHUB_STEP_SUMMARY": str(runner / "summary"),
        **{f"PICKLEGATE_{name.upper()}": value for name, value in inputs.items()},
    }
    with mock.patch.dict(os.environ, variables):
        outcome = picklegate("action")
    outputs = dict(line.split("=", 1) for line in (runner / "output").read_text().splitlines())
    summary = (runner / "summary").read_text(encoding="utf-8")
    return Step(outcome.code, outcome.out + outcome.err, outputs, summary)
