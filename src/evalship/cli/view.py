"""Browse runs, differences, failures, traces and audits, in a browser.

  evalship view
  evalship view --port 9000 --no-open
  evalship view --host 0.0.0.0

It shows the store in $EVALSHIP_HOME, and calls no model. Traces can be promoted into, and judges
audited for, the suites named: by default those under evals/ and any other here that has been run.

With --host it is for a team: it has only production's pages, changes nothing, and asks for the key
in EVALSHIP_VIEW_KEY.

Exit: 0 stopped, 2 bad usage.
"""

import sys
from argparse import ArgumentParser, Namespace

from evalship.commands.options import suite_arguments


def arguments(parser: ArgumentParser) -> None:
    suite_arguments(parser)
    add = parser.add_argument
    help = "listen here for a team, read-only (alone: 0.0.0.0)"
    add("--host", nargs="?", const="0.0.0.0", help=help)
    add("--port", type=int, help="0 picks a free one (default: 8788, or a free one if it is taken)")
    add("--no-open", action="store_true", help="do not open a browser, even on a terminal")
    add("--any-user", action="store_true", help="ask for no token, so any local user can open it")


def main(args: Namespace) -> int:
    import threading
    import webbrowser
    from pathlib import Path
    from tempfile import TemporaryDirectory

    from evalship.core.errors import UsageError
    from evalship.viewer.pages import Project
    from evalship.viewer.server import Viewer

    if args.host is not None:
        from evalship.gateway.callers import ApiKeys

        if args.any_user:
            raise UsageError("--host always asks for its key. Leave out --any-user.")
        ApiKeys()  # It refuses a gateway key that is also the viewer's.
    viewer = Viewer(Project(args.suites), args.port, args.host, args.any_user)
    print(viewer.url, flush=True)
    who = "Any user of this machine can open it" if args.any_user else "Keep its token private"
    if args.host is not None:
        who = "Read-only. Sign in with any name, and EVALSHIP_VIEW_KEY as the password"
    print(f"{who}. Ctrl-C stops it.", file=sys.stderr)
    with TemporaryDirectory(prefix="evalship-") as private:
        if sys.stdout.isatty() and not args.no_open and args.host is None:
            # Other users can read a browser's command line, so the token goes through a file.
            opener = Path(private, "open.html")
            opener.write_text(f'<meta http-equiv="refresh" content="0;url={viewer.url}">', "utf-8")
            address = viewer.url if args.any_user else opener.as_uri()
            # Opening some browsers waits for the page, which must be served meanwhile.
            threading.Thread(target=webbrowser.open, args=[address], daemon=True).start()
        viewer.serve()
    return 0
