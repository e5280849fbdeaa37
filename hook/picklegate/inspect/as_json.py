"""What `inspect --format json` prints: the report of `check`, with more keys. None is removed."""

from collections.abc import Mapping

from picklegate.core.judge import Verdict
from picklegate.core.sightings import Sighting
from picklegate.inspect import inventory
from picklegate.inspect.decompile import Decompiled
from picklegate.inspect.explainer import Explanation, PickleInfo
from picklegate.report import json
from picklegate.results import FileResult, Report

Record = dict[str, object]

# A sighting's other uses are the judge's own business, and may change.
_PUBLIC_USES = {"called", "instantiated", "held", "irregular"}


def one_file(report: Report, explained: Mapping[str, Explanation]) -> Record:
    records = [_file_record(file, explained[file.path]) for file in report.files]
    return json.document(report, records)


def many_files(report: Report, explained: Mapping[str, Explanation]) -> Record:
    document = one_file(report, explained)
    document["inventory"] = [
        {"global": row.name, "verdict": row.verdict, "why": row.why or None, "files": row.files}
        for row in inventory.rows(report, explained)
    ]
    document["weights_only"] = inventory.torch_summary(explained)._asdict()
    return document


def _file_record(file: FileResult, explanation: Explanation) -> Record:
    record = json.file_record(file)
    record["pickles"] = [_pickle_record(each) for each in explanation.pickles]
    record["verdicts"] = [
        _verdict_record(sighting, verdict) for sighting, verdict in explanation.verdicts
    ]
    record["weights_only"] = _weights_only_record(explanation)
    return record


def _pickle_record(pickle: PickleInfo) -> Record:
    decompiled = pickle.decompiled or Decompiled()
    return {
        "member": pickle.member,
        "offset": pickle.offset,
        "size": pickle.size,
        "protocol": pickle.protocol,
        "decompiled": decompiled.source,
        "decompile_error": decompiled.failure,
    }


def _verdict_record(sighting: Sighting, verdict: Verdict) -> Record:
    return {
        "global": sighting.dotted,
        "member": sighting.member,
        "offset": sighting.offset,
        "uses": sorted(sighting.uses & _PUBLIC_USES),
        "verdict": verdict.rule or "allowed",
        "why": verdict.detail or None,
    }


def _weights_only_record(explanation: Explanation) -> Record | None:
    answer = explanation.weights_only
    if answer is None:
        return None
    copy = explanation.plain_copy
    return {
        "verdict": answer.verdict,
        "snippet": answer.snippet,
        "reason": answer.reason,
        "command": copy.command if copy else None,
        "objections": answer.objections,
    }
