"""Rewrite a recording for another tensor-parallel size or kernel block size."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from kvfill.cli import arguments
from kvfill.errors import KVFillError
from kvfill.text import counted


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help="the recording")
    parser.add_argument(
        "--out", type=Path, required=True, metavar="DIR", help="a new folder, or one to finish"
    )
    parser.add_argument(
        "--tensor-parallel-size", "-tp", type=arguments.at_least(1), metavar="N", help="the ranks"
    )
    parser.add_argument(
        "--kernel-block-size", type=arguments.at_least(1), metavar="K", help="tokens in a page"
    )


def run(args: Namespace) -> None:
    if not (args.tensor_parallel_size or args.kernel_block_size):
        raise KVFillError("give --tensor-parallel-size, --kernel-block-size or both")

    from kvfill.cli.console import Screen, print_lines
    from kvfill.core.recording.convert import Conversion
    from kvfill.core.recording.reader import RecordingReader
    from kvfill.measure.progress import Progress

    recording = RecordingReader(args.folder.expanduser())
    conversion = Conversion(recording, args.tensor_parallel_size, args.kernel_block_size)
    with Screen() as screen:
        total = conversion.write(
            args.out.expanduser(),
            lambda done, missing: screen.show(Progress("Converting", done, missing)),
        )
    print_lines([f"{args.out} holds {counted(total, 'prompt')}."])
