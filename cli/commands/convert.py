"""Rewrite a recording for another tensor-parallel size or kernel block size."""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel

from kvfill.cli.console import Screen, print_lines
from kvfill.cli.flags import add_flags
from kvfill.errors import KVFillError
from kvfill.measure import Progress
from kvfill.measure.for_cli import Count, Flag
from kvfill.text import counted


class ConvertFlags(BaseModel):
    out: Annotated[Path, Flag("DIR", "a new folder, or one to finish")]
    tensor_parallel_size: Annotated[Count | None, Flag("N", "the ranks", short="-tp")] = None
    kernel_block_size: Annotated[Count | None, Flag("K", "tokens in a page")] = None


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help="the recording")
    add_flags(parser, ConvertFlags)


def run(args: Namespace) -> None:
    if not (args.tensor_parallel_size or args.kernel_block_size):
        raise KVFillError("give --tensor-parallel-size, --kernel-block-size or both")

    from kvfill.core.recording.convert import Conversion
    from kvfill.core.recording.reader import RecordingReader

    recording = RecordingReader(args.folder.expanduser())
    conversion = Conversion(recording, args.tensor_parallel_size, args.kernel_block_size)
    with Screen() as screen:
        total = conversion.write(
            args.out.expanduser(),
            lambda done, missing: screen.show(Progress("Converting", done, missing)),
        )
    print_lines([f"{args.out} holds {counted(total, 'prompt')}."])
