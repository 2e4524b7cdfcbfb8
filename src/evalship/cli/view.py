"""Browse runs, differences, failures, traces and audits, in a browser on this machine.

  evalship view
  evalship view --port 9000 --no-open

It shows the store in $EVALSHIP_HOME, and calls no model. Traces can be promoted into, and judges
audited for, the suites named: by default those under evals/ and any other here that has been run.

Exit: 0 stopped, 2 bad usage.
"""

import sys
from argparse import ArgumentParser, Namespace

from evalship.cli.options import suite_arguments


def arguments(parser: ArgumentParser) -> None:
    suite_arguments(parser)
    add = parser.add_argument
    add("--port", type=int, help="0 picks a free one (default: 8788, or a free one if it is taken)")
    add("--no-open", action="store_true", help="do not open a browser, even on a terminal")
    add("--any-user", action="store_true", help="let this machine's other users in too")


def main(args: Namespace) -> int:
    import threading
    import webbrowser

    from evalship.viewer.project import Project
    from evalship.viewer.server import Viewer

    viewer = Viewer(Project(args.suites), args.port, any_user=args.any_user)
    print(viewer.url, flush=True)
    who = "Any user of this machine" if viewer.any_user else "Only you"
    print(f"{who} can open it. Ctrl-C stops it.", file=sys.stderr)
    if sys.stdout.isatty() and not args.no_open:
        # Opening some browsers waits for the page, which must be served meanwhile.
        threading.Thread(target=webbrowser.open, args=[viewer.url], daemon=True).start()
    viewer.serve()
    return 0
