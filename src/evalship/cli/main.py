"""Picks the command, and turns errors into one line and an exit code."""

import gc
import os
import sys
from importlib import import_module

from evalship import __version__

COMMANDS = {
    "init": "Write a working suite, its cases and a CI workflow",
    "run": "Run suites and list the inputs that fail",
    "baseline": "Record how each case does, for the gate",
    "gate": "Fail on a real regression, and stay quiet on noise",
    "compare": "Compare two prompts, models or results, case by case",
    "audit": "Measure how far a judge can be believed",
    "route": "See whether a smaller model could take some requests",
    "serve": "Serve suites over OpenAI's and Anthropic's APIs",
    "traces": "List or show traces",
    "failures": "Show what fails in production, and what to do",
    "promote": "Turn traces into golden cases",
    "cache": "Inspect, clear or audit the cache",
    "view": "Browse runs, traces and audits",
    "import": "Convert a promptfoo config into suites",
}

HELP = """\
usage: evalship COMMAND [OPTIONS]

Test an LLM feature, gate it in CI, and ship the file that you tested.

{commands}

Start with `evalship init`. `evalship COMMAND --help` describes each command.
Exit: 0 passed, 1 failed or regressed, 2 bad usage, 3 could not measure, 130 interrupted."""

TYPE_CHECKING = False
if TYPE_CHECKING:
    from argparse import ArgumentParser


def parser_for(command: str) -> "ArgumentParser":
    import argparse

    module = import_module(f"evalship.cli.{'import_' if command == 'import' else command}")
    parser = argparse.ArgumentParser(
        prog=f"evalship {command}",
        description=module.__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.set_defaults(main=module.main)
    module.arguments(parser)
    return parser


def main(argv: list[str]) -> int:
    if len(argv) > 1 and argv[0] == "help":
        argv = [*argv[1:], "--help"]
    if not argv or argv[0] in ("-h", "--help", "help"):
        rows = (f"  {name:<10}{purpose}" for name, purpose in COMMANDS.items())
        print(HELP.format(commands="\n".join(rows)))
        return 0 if argv else 2
    if argv[0] in ("-V", "--version"):
        print(f"evalship {__version__}")
        return 0
    try:
        return _command(argv[0], argv[1:])
    except SystemExit as stop:  # From argparse, which has said why.
        return stop.code if isinstance(stop.code, int) else 2
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141


def _command(name: str, argv: list[str]) -> int:
    args = None
    if name in COMMANDS:
        parser = parser_for(name)
        args = (parser.parse_args if parser._subparsers else parser.parse_intermixed_args)(argv)

    from evalship.core.batches import flush_all
    from evalship.core.errors import EvalshipError, UsageError, unknown

    try:
        if args is None:
            raise UsageError(unknown("command", name, COMMANDS))
        code: int = args.main(args)
        sys.stdout.flush()
        return code
    except EvalshipError as error:
        from evalship.reports.text import harmless

        print(harmless(str(error)), file=sys.stderr)
        return error.exit_code
    finally:
        flush_all()


def script() -> None:
    """The `evalship` program."""
    # Most of what a command allocates is modules and results that live until it exits.
    gc.set_threshold(50_000, 20, 20)
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="replace")  # type: ignore[union-attr]
    try:
        code = main(sys.argv[1:])
    except Exception as error:  # Python would exit with 1, which CI reads as a regression.
        from evalship.core.secrets import scrub
        from evalship.core.usercode import describe

        print(f"evalship could not go on: {scrub(describe(error))}", file=sys.stderr)
        code = 3
        # If it was stdout that failed, Python would try it again and exit with 120.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    gc.freeze()
    sys.exit(code)
