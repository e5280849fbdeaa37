"""Write policy items as YAML."""

from collections.abc import Iterable, Mapping, Sequence

from picklegate.core.policy.model import Entry, Trust
from picklegate.escape import yaml_scalar

Item = str | Entry | Trust


def as_data(item: Item) -> str | dict[str, object]:
    """An item as it would be parsed from a policy."""
    if isinstance(item, str):
        return item
    fields: dict[str, object] = (
        {"global": item.name, "paths": list(item.paths)}
        if isinstance(item, Entry)
        else {"path": item.path, "sha256": item.sha256}
    )
    fields |= {"reason": item.reason, "expires": item.expires}
    fields = {key: value for key, value in fields.items() if value}
    return item[0] if len(fields) == 1 else fields


def flow(item: Item) -> str:
    return flow_value(as_data(item))


def block(items: Iterable[Item], dash_column: int = 2, gap: int = 2) -> list[str]:
    lines = []
    for item in map(as_data, items):
        rows = [flow_value(item)] if isinstance(item, str) else _pairs(item)
        lines.append(" " * dash_column + "-".ljust(gap) + rows[0])
        lines += [" " * (dash_column + gap) + row for row in rows[1:]]
    return lines


def _pairs(fields: Mapping[str, object]) -> list[str]:
    return [f"{key}: {flow_value(value)}" for key, value in fields.items()]


def flow_value(value: object) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(_pairs(value)) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(flow_value, value)) + "]"
    return yaml_scalar(value) if isinstance(value, str) else str(value)


def additions(presets: Sequence[str], entries: Sequence[Entry]) -> list[str]:
    lines = [f"presets: {flow_value(list(presets))}"] * bool(presets)
    return lines + ["allow:", *block(entries)] * bool(entries)
