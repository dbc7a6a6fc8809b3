"""How to read a file of prompts."""

from collections.abc import Sequence
from datetime import datetime
from typing import Annotated, Literal, TypeAlias

from pydantic import AfterValidator, BaseModel, BeforeValidator

from kvfill.measure.config_types import AnyCase, Flag

Format: TypeAlias = Literal["jsonl", "json", "csv", "tsv", "parquet", "text"]
TimeUnit: TypeAlias = Literal["s", "ms", "us", "ns"]
FORMAT_NAMES: dict[Format, str] = {
    "jsonl": "JSON Lines",
    "json": "JSON",
    "csv": "CSV",
    "tsv": "TSV",
    "parquet": "Parquet",
    "text": "running text",
}
FILE_KINDS = "JSON Lines, JSON, CSV, TSV, Parquet or text: a file, a folder or a pipe"
FieldName: TypeAlias = Annotated[str | None, BeforeValidator(lambda name: name or None)]


def _condition(text: str) -> str:
    if not text.partition("=")[0].strip() or "=" not in text:
        raise ValueError("write it as FIELD=VALUE, such as model=large")
    return text


Condition: TypeAlias = Annotated[str, AfterValidator(_condition)]
# A date or a number. What either means depends on the log's own clock.
Moment: TypeAlias = str | float | datetime | None


class PromptOptions(BaseModel):
    """Shared by the config of each measurement that takes prompts."""

    prompt_format: Annotated[
        Format | None,
        AnyCase,
        Flag("|".join(FORMAT_NAMES), "how to read --prompts (default: by its name and its start)"),
    ] = None
    prompt_field: Annotated[
        FieldName,
        Flag(
            "NAME",
            "the key or column that holds the prompt or its length, such as usage.prompt_tokens, "
            "or a sum, A+B (default: a well-known one)",
        ),
    ] = None
    output_field: Annotated[
        FieldName,
        Flag(
            "NAME",
            "the key or column that holds the output's length, or a sum, A+B "
            "(default: a well-known one)",
        ),
    ] = None
    time_field: Annotated[
        FieldName,
        Flag("NAME", "the key or column that holds the arrival time (default: a well-known one)"),
    ] = None
    time_unit: Annotated[
        TimeUnit | None,
        AnyCase,
        Flag("s|ms|us|ns", "the unit of the arrival times (default: as the file shows it)"),
    ] = None
    session_field: Annotated[
        FieldName,
        Flag(
            "NAME", "the key or column that names a request's session (default: a well-known one)"
        ),
    ] = None
    only: Annotated[
        Sequence[Condition],
        Flag(
            "FIELD=VALUE",
            "keep only the rows with this value, or with any for `*`; it may be repeated",
            repeats=True,
        ),
    ] = ()
    since: Annotated[
        Moment,
        Flag("TIME", "keep the requests from this date on; in a log with no dates, these seconds"),
    ] = None
    until: Annotated[Moment, Flag("TIME", "keep the requests before this time")] = None
    all_turns: Annotated[
        bool,
        Flag(None, "read a ShareGPT conversation as a whole chat, not only its first question"),
    ] = False

    @property
    def has_period(self) -> bool:
        return self.since is not None or self.until is not None
