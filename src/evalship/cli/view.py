"""Browse runs, differences, failures, traces and audits, in a browser on this machine.

  evalship view
  evalship view --port 9000 --no-open

It shows the store in $EVALSHIP_HOME, and calls no model. Traces can be promoted into, and judges
audited for, the suites named: by default those under evals/ and any other here that has been run.

Exit: 0 stopped, 2 bad usage.
"""

import sys
from argparse import ArgumentParser, Namespace

from evalship.commands.options import suite_arguments


def arguments(parser: ArgumentParser) -> None:
    suite_arguments(parser)
    add = parser.add_argument
    add("--port", type=int, help="0 picks a free one (default: 8788, or a free one if it is taken)")
    add("--no-open", action="store_true", help="do not open a browser, even on a terminal")
    add("--any-user", action="store_true", help="ask for no token, so any local user can open it")


def main(args: Namespace) -> int:
    import threading
    import webbrowser
    from pathlib import Path
    from tempfile import TemporaryDirectory

    from evalship.viewer.pages import Project
    from evalship.viewer.server import Viewer

    viewer = Viewer(Project(args.suites), args.port, any_user=args.any_user)
    print(viewer.url, flush=True)
    who = "Any user of this machine can open it" if args.any_user else "Keep its token private"
    print(f"{who}. Ctrl-C stops it.", file=sys.stderr)
    with TemporaryDirectory(prefix="evalship-") as private:
        if sys.stdout.isatty() and not args.no_open:
            # Other users can read a browser's command line, so the token goes through a file.
            opener = Path(private, "open.html")
            opener.write_text(f'<meta http-equiv="refresh" content="0;url={viewer.url}">', "utf-8")
            address = viewer.url if args.any_user else opener.as_uri()
            # Opening some browsers waits for the page, which must be served meanwhile.
            threading.Thread(target=webbrowser.open, args=[address], daemon=True).start()
        viewer.serve()
    return 0
