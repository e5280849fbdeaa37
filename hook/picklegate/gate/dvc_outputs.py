"""Judge the files that DVC pointers stand for."""

from picklegate.gate.project import Project
from picklegate.gate.runner import Gate
from picklegate.gate.scope import Scope
from picklegate.results import FileResult, Notice
from picklegate.sources.dvc import DvcView
from picklegate.sources.view import NOT_OPENED


def dvc_outputs(
    gate: Gate, project: Project, scope: Scope, pointers: list[str]
) -> list[FileResult]:
    view = DvcView(project.root, scope.view)
    for pointer in pointers:
        try:
            view.add(pointer)
        except NOT_OPENED as error:
            if gate.treatment(pointer).is_read:
                gate.notices.append(Notice("content-missing", f"not read: {error}", pointer))
    # What is on disk and was asked for is judged as it is.
    asked = set(scope.paths)
    return gate.judge_all(gate.jobs(view, (path for path in view.outputs if path not in asked)))
