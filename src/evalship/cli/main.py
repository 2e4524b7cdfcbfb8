"""Picks the command, and turns errors into one line and an exit code."""

import gc
import os
import sys
from importlib import import_module

from evalship import __version__
from evalship.core.streams import discard, safe_stream

# Each command's module and purpose, by job. The module is imported only when it is run. Its
# docstring is the help, and it has the functions `arguments(parser)` and `main(args)`.
JOBS = {
    "Get cases": {
        "init": ("cli.init", "Write a working suite, its cases and a CI workflow"),
        "review": ("review.command", "Sample logs or traces, and approve them as golden cases"),
        "promote": ("production.promote", "Turn traces into golden cases"),
        "import": ("promptfoo.command", "Convert a promptfoo config, or copy traces to PostgreSQL"),
    },
    "Improve a feature": {
        "run": ("cli.run", "Run suites and list the inputs that fail"),
        "compare": ("cli.compare", "Compare two prompts, models or results, case by case"),
        "audit": ("audit.command", "Measure how far a judge can be believed"),
        "route": ("routing.command", "See whether a smaller model could take some requests"),
    },
    "Protect it in CI": {
        "baseline": ("cli.baseline", "Record how each case does, for the gate"),
        "gate": ("cli.gate", "Fail on a real regression, and stay quiet on noise"),
    },
    "Ship it": {
        "serve": ("cli.serve", "Serve suites over OpenAI's and Anthropic's APIs"),
        "rollout": ("rollout.command", "Compare a canary or shadow with the present version"),
        "cache": ("cli.cache", "Inspect, clear or audit the cache"),
    },
    "Watch it": {
        "failures": ("production.failures", "Show what fails in production, and what to do"),
        "traces": ("production.traces", "List, show or erase traces"),
        "view": ("cli.view", "Browse runs, traces, audits and reviews"),
    },
}
COMMANDS = {name: command for commands in JOBS.values() for name, command in commands.items()}
_READ_TRACES = ("traces", "failures", "promote", "view")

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

    module = import_module(f"evalship.{COMMANDS[command][0]}")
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
        rows = []
        for job, commands in JOBS.items():
            rows += ["", job, *(f"  {name:<10}{it[1]}" for name, it in commands.items())]
        print(HELP.format(commands="\n".join(rows[1:])))
        return 0 if argv else 2
    if argv[0] in ("-V", "--version"):
        print(f"evalship {__version__}")
        return 0
    try:
        return _command(argv[0], argv[1:])
    except SystemExit as stop:  # argparse has already printed the help or the error.
        return stop.code if isinstance(stop.code, int) else 2
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130


def _command(name: str, argv: list[str]) -> int:
    args = None
    if name in COMMANDS:
        parser = parser_for(name)
        args = (parser.parse_args if parser._subparsers else parser.parse_intermixed_args)(argv)

    from evalship.core.errors import EvalshipError, UsageError, unknown
    from evalship.core.runtime import flush_all

    try:
        if args is None:
            raise UsageError(unknown("command", name, COMMANDS))
        if name in _READ_TRACES or getattr(args, "tool", None) == "traces":
            from evalship.production.location import locate_traces

            locate_traces(args)
        code: int = args.main(args)
        sys.stdout.flush()
        return code
    except EvalshipError as error:
        _print_error(str(error))
        return error.exit_code
    finally:
        flush_all()


def script() -> None:
    """The `evalship` program."""
    # Collect garbage rarely: most of what a command allocates lives until it exits. Any but a
    # server may wait until after its imports, which make over 100,000 objects.
    gc.set_threshold(50_000 if sys.argv[1:2] in (["serve"], ["view"]) else 200_000, 20, 20)
    sys.stdout, sys.stderr = safe_stream(sys.stdout, 1), safe_stream(sys.stderr, 2)
    try:
        code = main(sys.argv[1:])
    except Exception as error:  # Python would exit with 1, which CI reads as a regression.
        from evalship.core.usercode import describe

        _print_error(
            f"evalship could not go on: {describe(error)}",
            hint=". Set EVALSHIP_DEBUG=1 to see the traceback.",
        )
        code = 3
        # If it was stdout that failed, Python would try it again and exit with 120.
        discard(1)
    gc.freeze()  # Skips the collection at exit, which is slow after a large run.
    sys.exit(code)


def _print_error(message: str, hint: str = "") -> None:
    """Print an error that is being handled, after its traceback if EVALSHIP_DEBUG asks for it."""
    import traceback

    from evalship.core.secrets import remember_environment, scrub
    from evalship.reports.text import harmless

    is_debugging = os.environ.get("EVALSHIP_DEBUG", "") not in ("", "0")
    remember_environment()
    text = traceback.format_exc() + message if is_debugging else message + hint
    print(harmless(scrub(text)), file=sys.stderr)
