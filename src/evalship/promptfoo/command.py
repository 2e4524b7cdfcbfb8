"""Convert a promptfoo config into suites, or copy a file of traces to PostgreSQL.

  evalship import promptfoo promptfooconfig.yaml
  evalship import traces .evalship/traces.db

A config becomes a suite for each prompt and provider, with a list of what could not be converted.
It overwrites no file and runs none of the config's code.

Traces go to the database of EVALSHIP_TRACES_URL or trace.url. Their file is left as it is.

Exit: 0 written, even if parts were left out; 2 nothing was written.
"""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from evalship.commands import options


def arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("tool", choices=["promptfoo", "traces"], help="what the file is")
    add("file", type=Path, metavar="FILE", help="the config, in YAML or JSON, or a traces.db")
    add("--to", type=Path, default=Path("evals"), metavar="DIR", help="where to write (evals)")
    options.report_arguments(parser)


def main(args: Namespace) -> int:
    from msgspec.structs import asdict

    from evalship.commands.output import Reports
    from evalship.promptfoo.report import import_report
    from evalship.promptfoo.suites import import_promptfoo
    from evalship.reports.jsonfile import FORMAT
    from evalship.reports.numbers import count
    from evalship.reports.text import harmless

    with Reports(args) as reports:
        if args.tool == "traces":
            from evalship.tracing.moving import copy_traces
            from evalship.tracing.store import open_store

            copied, skipped = copy_traces(args.file, store := open_store())
            rest = f" Left out {skipped:,} that had expired or been copied before." * bool(skipped)
            reports.show([harmless(f"Copied {count(copied, 'trace')} to {store.name}.{rest}")])
            reports.json({"format": FORMAT, "copied": copied, "skipped": skipped})
            return 0
        imported = import_promptfoo(args.file, args.to)
        reports.show(import_report(imported))
        reports.json({"format": FORMAT, **asdict(imported)})
    return 0
