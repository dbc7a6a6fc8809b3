"""What the `kvfill` command needs beyond the public calls. It is private too."""

from kvfill.measure.commands import comparing, load_upgraded, page_of, ranking_of, report_of
from kvfill.measure.config import MAX_CONFIGURATIONS, SEVERAL
from kvfill.measure.config_types import AnyCase, Count, Flag, Positive, flags_in
from kvfill.measure.configurations.config_files import read_config
from kvfill.measure.engines.features import FEATURES
from kvfill.measure.engines.process.signals import Terminated, raising_on_termination
from kvfill.measure.engines.recipe_connector import is_ours
from kvfill.measure.fills.caveats import FillKind
from kvfill.measure.inputs.description import describe_file
from kvfill.measure.inputs.files import read_prompt_file
from kvfill.measure.prompt_options import FILE_KINDS, PromptOptions
from kvfill.measure.results.difference import DiffResult
from kvfill.measure.results.layout import Report, Table
from kvfill.measure.results.models import Measured
from kvfill.measure.results.saving import require_no_input, writable, write_text
from kvfill.measure.sizing.diff import sizings_diff_report
from kvfill.measure.sweep.diff_report import sweeps_diff_report
from kvfill.measure.sweep.exports import EXPORTS

__all__ = [
    "EXPORTS",
    "FEATURES",
    "FILE_KINDS",
    "MAX_CONFIGURATIONS",
    "SEVERAL",
    "AnyCase",
    "Count",
    "FillKind",
    "Flag",
    "Measured",
    "Positive",
    "PromptOptions",
    "Report",
    "Table",
    "Terminated",
    "comparing",
    "describe_file",
    "diff_report",
    "flags_in",
    "is_ours",
    "load_upgraded",
    "page_of",
    "raising_on_termination",
    "ranking_of",
    "read_config",
    "read_prompt_file",
    "report_of",
    "require_no_input",
    "writable",
    "write_text",
]


def diff_report(result: DiffResult) -> Report:
    return (sizings_diff_report if result.sizing else sweeps_diff_report)(result)
