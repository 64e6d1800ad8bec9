"""Parses dates in their usual spellings, as days since 1970. A time without a zone is UTC."""

import contextlib
import functools
import re
from datetime import UTC, date, datetime, time, timedelta, timezone

from trl_unlearn.data.conventions import DAY_FIRST, MONTH_FIRST, Form

EPOCH, DAY = datetime(1970, 1, 1, tzinfo=UTC), timedelta(days=1)
ISO_DATE = re.compile(r"\d{4}([-/])\d\d\1\d\d(?!\d)")
WORD, NTH = r"[a-z]{3,9}\.?", r"\d\d?(?:st|nd|rd|th|\.)?"
DATE = re.compile(
    rf"""
    (?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,?\s)?
    (?P<day>
        \d{{4}}(?P<a>[-/.])\d\d?(?P=a)\d\d? | \d\d?(?P<b>[-/])\d\d?(?P=b)(?:\d\d){{1,2}}
        | \d\d?\.\s?\d\d?\.\s?\d{{4}} | \d\d\.\d\d\.\d\d
        | (?:{NTH}[-/\s]?{WORD} | {WORD}[-/\s]{NTH}(?!\d)),?[-/\s]?(?:\d\d){{1,2}}
    )
    (?:(?:t|,?\s+(?:at\s)?)(?P<time>\d\d?[:\s].*))?
    """,
    re.VERBOSE,
)
TIME = re.compile(
    r"(\d\d?)((?::\d\d){0,2}(?:[.,]\d+)?)\s*(?:([ap])\.?m\.?)?\s*(?:utc|gmt|z)?([-+][\d:]+)?"
)
NAMED_MONTH = ("%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y")
# Years of two digits. Birth dates that reach back to the 1930s pass through the gap, and stop.
CENTURIES = dict.fromkeys(range(40), "20") | dict.fromkeys(range(50, 100), "19")


def _days(moment: datetime) -> float:
    return (moment.replace(tzinfo=moment.tzinfo or UTC) - EPOCH) / DAY


def iso_days(text: str) -> float | None:
    """Parse an ISO date with any time and zone, or return None."""
    if not ISO_DATE.match(text):
        return None
    try:
        return _days(datetime.fromisoformat(text.replace("/", "-")))
    except ValueError:
        return None


def iso_text(days: float) -> str:
    # In UTC, 9999-12-31 23:59:59.999999 would round into a year that Python does not have.
    zone = timezone(timedelta(hours=-23 if days > 0 else 23))
    return (EPOCH.astimezone(zone) + days * DAY).isoformat()


def read_date(text: str, order: str = DAY_FIRST) -> tuple[float, Form] | None:
    """Parse a date with any time and zone, or return None. An ambiguous one is read in `order`."""
    if not (found := DATE.fullmatch(text.lower())):
        return None
    days, clock = _readings(found["day"]), _time(found["time"] or "0")
    if not days or clock is None:
        return None
    convention = order if order in days else min(days)
    form = Form("date", convention, is_ambiguous=len(days) > 1)
    return _days(datetime.combine(days[convention], clock)), form


@functools.lru_cache(2**16)
def _readings(text: str) -> dict[str, date]:
    """Return the day that a text means by each convention, or under "" if it needs none."""
    first, second, last = re.findall(r"\d+|[a-z]{3,}", re.sub(r"sept\b", "sep", text))
    if len(first) == 4 and first.isdigit():
        formats = [("", "%Y %m %d")]
    elif len(last) == 2 and int(last) not in CENTURIES:
        return {}
    else:
        last = CENTURIES[int(last)] + last if len(last) == 2 else last
        is_named = not (first + second).isdigit()
        numbered = [(DAY_FIRST, "%d %m %Y"), (MONTH_FIRST, "%m %d %Y")]
        formats = [("", each) for each in NAMED_MONTH] if is_named else numbered
    days = {}
    for convention, each in formats:
        with contextlib.suppress(ValueError):
            days[convention] = datetime.strptime(f"{first} {second} {last}", each).date()
    return days if len(set(days.values())) == len(days) else {"": days[DAY_FIRST]}


def _time(text: str) -> time | None:
    if not (found := TIME.fullmatch(text)):
        return None
    hour, rest, half, zone = found.groups("")
    if half and int(hour) > 12:
        return None
    hours = int(hour) % 12 + 12 * (half == "p") if half else int(hour)
    try:
        return time.fromisoformat(f"{hours:02}{rest}{zone}")
    except ValueError:
        return None
