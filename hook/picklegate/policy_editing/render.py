"""Writing the items of a policy's lists as YAML."""

from collections.abc import Iterable, Mapping, Sequence

from picklegate.core.policy.model import Entry, Trust
from picklegate.escape import yaml_scalar

# A preset's name or a path pattern, an entry of `allow` or `deny`, or an entry of `trust`.
Item = str | Entry | Trust


def as_data(item: Item) -> str | dict[str, object]:
    """An item as a YAML parser would return it. An entry with only a name is just that name."""
    if isinstance(item, str):
        return item
    fields: dict[str, object]
    if isinstance(item, Trust):
        fields = {"path": item.path, "sha256": item.sha256}
    elif item.paths or item.reason or item.expires:
        fields = {"global": item.name, "paths": list(item.paths)}
    else:
        return item.name
    fields |= {"reason": item.reason, "expires": item.expires}
    return {key: value for key, value in fields.items() if value}


def flow(item: Item) -> str:
    """An item on one line: `{global: mymodels.Net, paths: [model.pt]}`."""
    return flow_value(as_data(item))


def flow_value(value: object) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(pairs(value)) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(flow_value, value)) + "]"
    if isinstance(value, str):
        return yaml_scalar(value)
    return str(value)


def pairs(fields: Mapping[str, object]) -> list[str]:
    return [f"{key}: {flow_value(value)}" for key, value in fields.items()]


def block(items: Iterable[Item], *, dash_column: int = 2, dash_width: int = 2) -> list[str]:
    """Items with a dash before each. `dash_width` counts the dash and the spaces after it."""
    indent = " " * dash_column
    lines = []
    for data in map(as_data, items):
        first, *rest = [flow_value(data)] if isinstance(data, str) else pairs(data)
        lines.append(indent + "-".ljust(dash_width) + first)
        lines += [indent + " " * dash_width + row for row in rest]
    return lines


def additions(presets: Sequence[str], entries: Sequence[Entry]) -> list[str]:
    """The lines of a policy that has just these presets and `allow` entries."""
    lines = []
    if presets:
        lines.append(f"presets: {flow_value(list(presets))}")
    if entries:
        lines += ["allow:", *block(entries)]
    return lines
