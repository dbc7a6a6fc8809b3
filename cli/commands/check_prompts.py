"""`kvfill check --prompts`: what a file is taken for."""

import json
import sys
from argparse import Namespace

from kvfill.cli.flags import config_from
from kvfill.measure.for_cli import PromptOptions, describe_file, read_prompt_file
from kvfill.text import one_line


def check_prompts(args: Namespace) -> None:
    file = read_prompt_file(args.prompts, config_from(args, PromptOptions))
    found, lines = describe_file(file)
    words = "\n".join(map(one_line, lines))
    if args.json:
        print(json.dumps({"format": file.format, **found._asdict()}))
    print(words, file=sys.stderr if args.json else sys.stdout)
