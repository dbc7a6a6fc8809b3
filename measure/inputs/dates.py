"""Reads a time as people and tools spell it: as a number, or as a date."""

import re
from contextlib import suppress
from datetime import UTC, datetime, tzinfo
from functools import lru_cache

import numpy as np
import pyarrow as pa

from kvfill.measure.inputs.fields import PLACEHOLDERS
from kvfill.measure.inputs.rows import Array, as_words
from kvfill.measure.inputs.trace_table import Floats

# The kinds of time. A log's must all be of one.
EMPTY, UNREADABLE, NUMBER, LOCAL_DATE, ZONED_DATE = range(5)
KIND_WORDS = {
    NUMBER: "numbers",
    LOCAL_DATE: "dates with no time zone",
    ZONED_DATE: "dates with a time zone",
}
PER_SECOND = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}
# Before exactly three digits, a comma could also mark thousands, unless more precede it.
DECIMAL = re.compile(
    r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?|-?\d+,(\d{1,2}|\d{4,})|(0|\d{4,}),\d+", re.IGNORECASE
)
DAY_AND_TIME = re.compile(
    r"(?P<day>.{6,30}?)(([ T:]|, | @ )(?P<hour>\d\d?)(?P<rest>:\d\d(:\d\d([.,]\d+)?)?))?"
    r" ?(?P<half>[AP]M)? ?(?P<zone>Z|UTC|GMT|[-+]\d\d:?\d\d)?( UTC)?",
    re.IGNORECASE,
)
DAY_FORMATS = ("%Y %m %d", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y", "%a %d %b %Y")


def compact_times(texts: Array) -> Array:
    """As numbers, or as pyarrow's dates in the first one's zone; or else as they are."""
    first = time_in(str(next(iter(texts.drop_null()), "")))
    kind = pa.timestamp("ns", first.tzinfo) if isinstance(first, datetime) else pa.float64()
    with suppress(pa.ArrowInvalid):
        return texts.cast(kind)
    return texts


def times_in(chunk: Array, day_first: bool) -> tuple[Floats, Floats, tzinfo | None]:
    """Each row's number, which of a date is its seconds since 1970; its kind; and their zone."""
    if pa.types.is_timestamp(chunk.type):
        # A float holds a date's microseconds exactly, and its nanoseconds no longer.
        micros = chunk.cast(pa.timestamp("us", chunk.type.tz), safe=False).cast(pa.int64())
        seconds = micros.to_numpy(zero_copy_only=False) / PER_SECOND["us"]
        zone = pa.scalar(0, pa.timestamp("s", chunk.type.tz)).as_py().tzinfo
        return seconds, np.where(np.isnan(seconds), EMPTY, ZONED_DATE if zone else LOCAL_DATE), zone
    with suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
        if not pa.types.is_boolean(chunk.type):
            numbers = chunk.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
            kinds = np.where(np.abs(numbers) < 1e30, NUMBER, UNREADABLE)
            return numbers, np.where(np.isnan(numbers), EMPTY, kinds), None
    coded = as_words(chunk).fill_null("").dictionary_encode()
    texts = coded.dictionary.to_pylist()
    times = [time_in(text, day_first) for text in texts]
    pairs = np.array([_number_and_kind(*each) for each in zip(times, texts, strict=True)])
    zone = next((time.tzinfo for time in times if isinstance(time, datetime)), None)
    numbers, kinds = pairs.reshape(-1, 2)[coded.indices.to_numpy()].T
    return numbers, kinds, zone


def _number_and_kind(time: float | datetime | None, text: str) -> tuple[float, int]:
    if time is None:
        return np.nan, EMPTY if text.lower() in PLACEHOLDERS else UNREADABLE
    if isinstance(time, datetime):
        return seconds_of(time), ZONED_DATE if time.tzinfo else LOCAL_DATE
    return time, NUMBER


def seconds_of(date: datetime) -> float:
    """A date with no zone counts as if it were in UTC."""
    return date.replace(tzinfo=date.tzinfo or UTC).timestamp()


def date_at(seconds: float, zone: tzinfo | None) -> datetime:
    return datetime.fromtimestamp(seconds, zone or UTC).replace(tzinfo=zone)


def time_in(text: str, day_first: bool | None = None) -> float | datetime | None:
    """`day_first` says how to read 01/02/2024. Without it, such a date is none."""
    if DECIMAL.fullmatch(text):
        return float(text.replace(",", "."))
    with suppress(ValueError):
        return datetime.fromisoformat(text)
    parts = DAY_AND_TIME.fullmatch(text)
    day = parts and _iso_day(parts["day"], day_first)
    if not (parts and day):
        return None
    hour = int(parts["hour"] or 0)
    if parts["half"]:
        hour = hour % 12 + 12 * (parts["half"].upper() == "PM")
    zone = re.sub(r"(?i)[a-z]+", "Z", parts["zone"] or "")
    with suppress(ValueError):
        return datetime.fromisoformat(f"{day} {hour:02}{parts['rest'] or ':00'}{zone}")
    return None


@lru_cache(maxsize=4096)
def _iso_day(text: str, day_first: bool | None) -> str | None:
    numeric = {True: ["%d %m %Y", "%d %m %y"], False: ["%m %d %Y", "%m %d %y"], None: []}
    # Only those who put the day first write dots.
    for each in (*DAY_FORMATS, *numeric["." in text or day_first]):
        with suppress(ValueError):
            return f"{datetime.strptime(re.sub(r'[-/., ]+', ' ', text), each):%Y-%m-%d}"
    return None
