"""Convert a promptfoo config into suites, and list what could not be converted.

  evalship import promptfoo promptfooconfig.yaml

It writes a suite for each prompt and provider. It overwrites no file and runs none of the
config's code.

Exit: 0 written, even if parts were left out; 2 nothing was written.
"""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from evalship.commands import options


def arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("tool", choices=["promptfoo"], help="the tool that the config is for")
    add("file", type=Path, metavar="FILE", help="the config, in YAML or JSON")
    add("--to", type=Path, default=Path("evals"), metavar="DIR", help="where to write (evals)")
    options.report_arguments(parser)


def main(args: Namespace) -> int:
    from msgspec.structs import asdict

    from evalship.commands.output import Reports
    from evalship.promptfoo.report import import_report
    from evalship.promptfoo.suites import import_promptfoo
    from evalship.reports.jsonfile import FORMAT

    with Reports(args) as reports:
        imported = import_promptfoo(args.file, args.to)
        reports.show(import_report(imported))
        reports.json({"format": FORMAT, **asdict(imported)})
    return 0
