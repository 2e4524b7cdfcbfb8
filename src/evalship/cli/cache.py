"""Inspect, clear or audit the cache.

  evalship cache stats
  evalship cache clear evals/support.eval.yaml
  evalship cache audit pairs.jsonl

The cache is the one in EVALSHIP_HOME, unless EVALSHIP_CACHE_URL or the suite names a Redis.

Exit: 0 done, 2 bad usage, or a cache that cannot be used.
"""

from argparse import ArgumentParser, Namespace, RawDescriptionHelpFormatter
from typing import Any

from evalship.commands import options

_STYLE: dict[str, Any] = {"formatter_class": RawDescriptionHelpFormatter, "allow_abbrev": False}
_ACTIONS = {
    "stats": "say how many replies the cache holds, their size and where",
    "clear": "forget every reply, and the semantic cache's questions",
}


def arguments(parser: ArgumentParser) -> None:
    from evalship.semantic import command

    actions = parser.add_subparsers(dest="action", required=True, metavar="ACTION")
    exits = "Exit: 0 done, 2 bad usage, or a cache that cannot be used."
    for name, purpose in _ACTIONS.items():
        about = f"{purpose.capitalize()}.\n\n  evalship cache {name}\n\n{exits}"
        action = actions.add_parser(name, help=purpose, description=about, **_STYLE)
        action.add_argument("suite", nargs="?", metavar="SUITE", help="use this suite's cache.url")
        options.report_arguments(action)
    purpose = "measure the semantic cache's hits and false hits on pairs of questions"
    audit = actions.add_parser("audit", help=purpose, description=command.__doc__, **_STYLE)
    command.arguments(audit)
    audit.set_defaults(main=command.main)


def main(args: Namespace) -> int:
    from msgspec.structs import asdict

    from evalship.cache import open_cache
    from evalship.commands.output import Reports
    from evalship.core.settings import CacheSettings
    from evalship.reports.jsonfile import FORMAT
    from evalship.reports.numbers import count, size
    from evalship.reports.text import harmless
    from evalship.semantic import store
    from evalship.suite import load_suite

    with Reports(args) as reports:
        settings = load_suite(args.suite).settings.cache if args.suite else CacheSettings()
        cache = open_cache(settings)
        clearing = args.action == "clear"
        stats = cache.clear() if clearing else cache.stats()
        removed = {"questions": store.clear(settings)} if clearing else {}
        held = f"{count(stats.entries, 'reply', 'replies')} ({size(stats.bytes)})"
        if questions := removed.get("questions"):
            held += f" and {count(questions, 'question')}"
        said = f"Removed {held} from" if clearing else f"{held} in"
        reports.show([harmless(f"{said} {stats.location}")])
        reports.json({"format": FORMAT, **asdict(stats), **removed})
        return 0
