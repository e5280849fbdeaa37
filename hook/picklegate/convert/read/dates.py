"""A pickled date or datetime as ISO 8601 text.

Both are pickled as a call with the fields packed in bytes. A datetime's time zone is a second
argument, and becomes its offset from UTC at that moment: `2024-07-01T12:00:00.000000+02:00`.
"""

import struct
from datetime import date, datetime, timedelta, timezone, tzinfo
from functools import cache
from typing import Any

from picklegate.convert.read.refusals import NoEquivalent
from picklegate.convert.read.values import attributes
from picklegate.core.opcodes.byte_values import open_bytes
from picklegate.core.opcodes.values import Node

DATES = ("datetime.date", "datetime.datetime")

_FOLD = 128  # a bit of the month: it is the second time that the clocks showed this hour


def as_text(node: Node) -> str:
    packed, *zones = node.args
    with open_bytes(packed) as blob:
        raw = blob.read_at(0, 10)
    if node.kind == "datetime.date":
        return date(*struct.unpack(">HBB", raw)).isoformat()

    year, month, day, hour, minute, second, micro = struct.unpack(">H5B3s", raw)
    moment = datetime(year, month % _FOLD, day, hour, minute, second, fold=month // _FOLD)
    moment = moment.replace(microsecond=int.from_bytes(micro, "big"))
    if zones:
        moment = moment.replace(tzinfo=_zone(zones[0]))
    return moment.isoformat(timespec="microseconds")


def _zone(node: Any) -> tzinfo:
    """A time zone of the standard library, pytz or dateutil."""
    match node.kind, node.args:
        case (("pytz._UTC" | "dateutil.tz.tz.tzutc"), _):
            return timezone.utc
        case "datetime.timezone", (offset, *_):
            return _fixed(offset)
        case "dateutil.tz.tz.tzoffset", (_name, offset):
            return _fixed(offset)
        case "dateutil.tz.tz.tzoffset", _:
            return _fixed(attributes(node)["_offset"])
        case "pytz.FixedOffset", (minutes,):
            return timezone(timedelta(minutes=minutes))
        case "pytz._p", (_key, seconds, *_):
            return timezone(timedelta(seconds=seconds))
        case (("zoneinfo.ZoneInfo._unpickle" | "pytz._p"), (str(key), *_)):
            return _named(key)
        case "dateutil.tz._tzfile._unpickle", (_class, str(key), *_):
            return _named(key)
        case "dateutil.tz.tz.tzfile", (_, str(file)):
            return _named(file.rpartition("zoneinfo/")[2])
    raise _unknown(node.kind)


def _fixed(offset: Node) -> tzinfo:
    if offset.kind != "datetime.timedelta":
        raise ValueError("an offset is a timedelta")
    return timezone(timedelta(*offset.args))


def _named(key: str) -> tzinfo:
    import zoneinfo

    # The file chooses among this machine's zones, and cannot have anything else looked up.
    if key not in _known_zones():
        raise _unknown(key[:80])
    return zoneinfo.ZoneInfo(key)


@cache
def _known_zones() -> set[str]:
    import zoneinfo

    return zoneinfo.available_timezones()


def _unknown(zone: str) -> NoEquivalent:
    return NoEquivalent(f"a datetime in a time zone that is unknown here ({zone}); save it in UTC")
