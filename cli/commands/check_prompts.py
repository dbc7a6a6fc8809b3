"""`kvfill check --prompts`: what a file is taken for."""

import json
import sys
from argparse import Namespace

from kvfill.cli.flags import config_from
from kvfill.errors import KVFillError
from kvfill.measure.for_cli import PromptOptions, describe_file, read_prompt_file
from kvfill.text import one_line


def check_prompts(args: Namespace) -> None:
    file = read_prompt_file(args.prompts, config_from(args, PromptOptions))
    found, lines = describe_file(file)
    if args.time_field and file.clock.question:
        raise KVFillError(f"{file.path}: {file.clock.question}")
    if args.json:
        print(json.dumps({"format": file.format, **found._asdict()}))
        if file.clock.question:
            print(one_line(f"kvfill: {file.clock.question}"), file=sys.stderr)
    else:
        print("\n".join(map(one_line, lines)))
