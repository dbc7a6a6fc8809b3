"""How to read a file of prompts."""

from typing import Annotated, Literal, TypeAlias

from pydantic import BaseModel, BeforeValidator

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
            "the key or column that holds the prompt or its length, such as usage.prompt_tokens "
            "(default: a well-known one)",
        ),
    ] = None
    output_field: Annotated[
        FieldName,
        Flag(
            "NAME", "the key or column that holds the output's length (default: a well-known one)"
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
    all_turns: Annotated[
        bool,
        Flag(None, "read a ShareGPT conversation as a whole chat, not only its first question"),
    ] = False
