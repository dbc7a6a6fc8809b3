"""Show what a recording holds and what it is valid for."""

import json
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from kvfill.cli.console import print_lines, print_table
from kvfill.measure.for_cli import Table

MEASURES = ("mean", "std", "min", "max", "non_finite")


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help="the recording")
    parser.add_argument("--verify", action="store_true", help="check every byte's checksum")
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(args: Namespace) -> None:
    from kvfill.core.recording.reader import RecordingReader
    from kvfill.core.recording.statistics import layer_statistics

    recording = RecordingReader(args.folder.expanduser())
    manifest = recording.manifest
    layers = []
    for rank, recorded in enumerate(manifest.ranks):
        for _ in recording.open_each(rank, args.verify):
            pass
        statistics = layer_statistics(recording, rank)
        layers += [
            {"rank": rank, "name": name, **layer.model_dump(), "statistics": statistics[name]}
            for name, layer in recorded.items()
        ]
    summary = {
        "format_version": manifest.version,
        "source": manifest.source,
        "valid_for": manifest.valid_for,
        "bytes": sum(file.bytes for prompt in manifest.prompts for file in set(prompt.files)),
        "prompts": [{"id": prompt.id, "tokens": prompt.tokens} for prompt in manifest.prompts],
        "layers": layers,
        "verified": args.verify,
    }
    if args.json:
        print(json.dumps(summary, indent=2))
    else:
        _show(summary)


def _show(summary: dict[str, Any]) -> None:
    from kvfill.text import size_text

    lengths = [prompt["tokens"] for prompt in summary["prompts"]]
    valid_for = {
        key: value for key, value in summary["valid_for"].items() if not isinstance(value, dict)
    }
    for key in ("backend", "cpu_isa", "kernel_block_size"):
        found = {str(layer[key]) for layer in summary["layers"] if layer[key]}
        valid_for[key] = "/".join(sorted(found))
    print_lines(
        [
            f"Format version: {summary['format_version']}",
            f"Made from: {_pairs(summary['source'])}",
            f"Valid for: {_pairs(valid_for)}",
            f"Prompts: {len(lengths)}, of {min(lengths, default=0)} to {max(lengths, default=0)} "
            f"tokens ({sum(lengths)} in all)",
            f"Size: {size_text(summary['bytes'])}",
            f"Checksums: {'all match' if summary['verified'] else 'not checked (use --verify)'}",
            "",
        ]
    )
    rows = []
    for layer in summary["layers"]:
        values = [(layer["statistics"] or {}).get(measure) for measure in MEASURES]
        shape = "x".join(map(str, layer["shape"]))
        described = [layer["name"], str(layer["rank"]), layer["kind"], layer["dtype"], shape]
        rows.append(described + ["-" if value is None else f"{value:.3g}" for value in values])
    print_table(Table(("layer", "rank", "kind", "dtype", "page", *MEASURES), rows, text_columns=5))


def _pairs(fields: dict[str, Any]) -> str:
    return ", ".join(f"{key} {value}" for key, value in fields.items() if value)
