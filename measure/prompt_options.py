"""How to read a file of prompts."""

from typing import Literal, TypeAlias

from pydantic import BaseModel, Field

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


class PromptOptions(BaseModel):
    """Shared by the config of each measurement that takes prompts."""

    prompt_format: Format | None = None  # None: by the file's name and its start
    prompt_field: str | None = Field(default=None, min_length=1)  # None: by the record's own fields
    output_field: str | None = Field(default=None, min_length=1)
    time_field: str | None = Field(default=None, min_length=1)
    time_unit: TimeUnit | None = None  # None: as the file shows it
    all_turns: bool = False  # of a ShareGPT conversation, and not only its first question
    session_field: str | None = Field(default=None, min_length=1)
    only: tuple[str, ...] = ()
    since: str | None = None
    until: str | None = None
