"""A sweep as CSV: a row for each point and each skipped one, with all else repeated beside it."""

import csv
import io
import json
from typing import Any

from kvfill.errors import KVFillError
from kvfill.measure.sweep.result import BenchProvenance, BenchResult, Point
from kvfill.text import parse_json

FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
# The columns that were released keep their places, and new ones go after them.
FIRST_COLUMNS = (
    *("context", "batch", "tpot_ms", "tokens_per_s", "tokens_per_s_per_user", "step_ms_median"),
    *("step_ms_p90", "step_ms_p99", "spread", "timed_steps", "admission_ms", "fill_ms"),
    *("prefilled_tokens", "preemptions", "fidelity", "skipped", "model", "engine_flags", "dtype"),
    *("seed", "hardware", "kvfill", "vllm", "torch", "python", "date", "strategy", "output_len"),
    *("repeats", "requested_context", "tpot_ms_median", "tpot_ms_mean", "tpot_ms_low"),
    *("tpot_ms_high", "repeat_tpot_ms", "noisy", "device_step_ms", "acceptance_length"),
    *("accepted_tokens", "drafted_tokens", "tokens_per_s_per_device", "cache_usage", "mix"),
    *("percentile_ms", "percentile_ms_low", "percentile_ms_high", "largest_batch", "max_batch"),
    *("max_batch_tpot_ms", "max_batch_limited_by", "devices", "tensor_parallel_size"),
    *("pipeline_parallel_size", "data_parallel_size", "decode_context_parallel_size"),
    *("expert_parallel", "max_model_len", "kv_cache_tokens", "kv_cache_dtype"),
    *("attention_backend", "cuda_graph_mode", "async_scheduling", "num_speculative_tokens"),
    *("forced_acceptance_length", "forced_routing", "url", "has_experts", "dummy_weights"),
    *("strategy_reason", "precision", "max_tpot_ms", "percentile", "warnings", "complete"),
    "format_version",
    *("repeat_tpot_ms_mean", "repeat_percentile_ms", "engine_step_ms", "cuda_graph", "power_w"),
    *("clock_mhz", "explanation", "max_batch_low", "max_batch_high", "sampling", "starts"),
    *("caveats",),
)
# Each column of a context's search, and its field in `MaxBatch`.
SEARCH_COLUMNS = {
    "max_batch": "batch",
    "max_batch_tpot_ms": "tpot_ms",
    "max_batch_limited_by": "limited_by",
    "max_batch_low": "batch_low",
    "max_batch_high": "batch_high",
}
RESULT_COLUMNS = ("warnings", "complete", "format_version", "caveats")
JSON_COLUMNS = {
    *("strategy", "repeat_tpot_ms", "warnings", "caveats", "sampling", "explanation", "serve_args"),
    *("repeat_tpot_ms_mean", "repeat_percentile_ms"),
}
COLUMNS = list(
    dict.fromkeys(
        [
            *FIRST_COLUMNS,
            *Point.model_fields,
            *SEARCH_COLUMNS,
            *BenchProvenance.model_fields,
            *RESULT_COLUMNS,
        ]
    )
)


def to_csv(result: BenchResult) -> str:
    content = result.model_dump()
    shared = content["provenance"] | {column: content[column] for column in RESULT_COLUMNS}
    searches = {
        _series(found): {column: found[field] for column, field in SEARCH_COLUMNS.items()}
        for found in content["max_batch"]
    }
    skipped = [row | {"skipped": row["reason"]} for row in content["skipped"]]
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(COLUMNS)
    for row in content["points"] + skipped:
        cells = row | shared | searches.get(_series(row), {})
        writer.writerow(_to_cell(cells.get(column)) for column in COLUMNS)
    return text.getvalue()


def from_csv(text: str, where: str) -> dict[str, Any]:
    """The same content as the JSON's, with numbers still as text."""
    reader = csv.reader(io.StringIO(text), strict=True)
    try:
        lines = [(reader.line_num, cells) for cells in reader if any(map(str.strip, cells))]
    except csv.Error as error:
        raise KVFillError(f"{where}, line {reader.line_num}: not valid CSV: {error}") from None
    columns = [name.strip().lower() for name in lines[0][1]] if lines else []
    if not {"context", "batch", "tpot_ms"} <= set(columns):
        raise KVFillError(
            f"{where} is not a result of kvfill: it is not JSON, and its first line does not "
            "name the columns context, batch and tpot_ms, with commas between them"
        )
    rows = [_from_cells(columns, cells, f"{where}, line {number}") for number, cells in lines[1:]]
    if not rows:
        raise KVFillError(f"{where} holds no point")
    shared = [{key: row.get(key) for key in BenchProvenance.model_fields} for row in rows]
    if differing := [key for other in shared for key in other if other[key] != shared[0][key]]:
        raise KVFillError(f"{where} mixes several sweeps: its rows differ in {differing[0]}")
    searches = {
        _series(row): {field: row.get(column) for column, field in SEARCH_COLUMNS.items()}
        for row in rows
        if "max_batch" in row
    }
    return {
        "points": [row for row in rows if "skipped" not in row],
        "skipped": [row | {"reason": row["skipped"]} for row in rows if "skipped" in row],
        "max_batch": [
            found | {"context": context, "mix": mix} for (context, mix), found in searches.items()
        ],
        "provenance": rows[0],
        **{column: rows[0][column] for column in RESULT_COLUMNS if column in rows[0]},
    }


def _series(row: dict[str, Any]) -> tuple[object, object]:
    return row.get("context"), row.get("mix")


def _to_cell(value: object) -> object:
    """A leading apostrophe keeps a spreadsheet from running text as a formula."""
    if isinstance(value, dict | list):
        return json.dumps(value)
    return f"'{value}" if isinstance(value, str) and value.startswith(FORMULA_STARTS) else value


def _from_cells(columns: list[str], cells: list[str], where: str) -> dict[str, Any]:
    if any(map(str.strip, cells[len(columns) :])):
        raise KVFillError(f"{where}: {len(cells)} cells under {len(columns)} columns")
    row: dict[str, Any] = {}
    for column, cell in zip(columns, map(str.strip, cells), strict=False):
        if cell and column in JSON_COLUMNS:
            row[column] = parse_json(cell, f"{where}, {column}")
        elif cell:
            is_guarded = cell.startswith("'") and cell[1:].startswith(FORMULA_STARTS)
            row[column] = cell[1:] if is_guarded else cell
    return row
