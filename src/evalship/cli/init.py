"""Write a working suite, its cases and a GitHub workflow. No file is overwritten.

  evalship init

The model is a cheap one from a provider whose key is set, or else a small local one.

Exit: 0 written, 2 bad usage.
"""

from argparse import ArgumentParser, Namespace
from pathlib import Path

_STARTER = Path(__file__).with_name("starter")
_FILES = {
    "sentiment.eval.yaml": "evals/sentiment.eval.yaml",
    "sentiment.csv": "evals/sentiment.csv",
    "workflow.yml": ".github/workflows/evals.yml",
}


def arguments(parser: ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", nargs="?", default=".", help="the project")
    parser.add_argument("--model", help="provider:name to start with")


def main(args: Namespace) -> int:
    import shlex
    from importlib.util import find_spec

    from evalship.core import install
    from evalship.core.files import read_text, replacing
    from evalship.core.settings import ModelSettings
    from evalship.providers import connect, default_model
    from evalship.providers.presets import PRESETS, setting

    model = connect(ModelSettings(args.model or default_model())).id
    preset = PRESETS.get(model.partition(":")[0])
    keys = preset.keys if preset else ()
    key = next(filter(setting, keys), keys[0] if keys else "")
    url = install.source() or ""
    blanks = {
        "__MODEL__": model,
        # CI can fetch from no other kind of source.
        "__SOURCE__": url if url.startswith("git+https://") else "${{ vars.EVALSHIP_SOURCE }}",
        "__EXTRAS__": "" if preset else "[local]",
        "__NEEDS_KEYS__": str(bool(key)).lower(),
        "          __KEY__\n": key and f"          {key}: ${{{{ secrets.{key} }}}}\n",
    }
    for source, name in _FILES.items():
        path, text = Path(args.folder, name), read_text(_STARTER / source)
        if path.exists():
            print(f"Kept  {path}, which was there already")
            continue
        for blank, value in blanks.items():
            text = text.replace(blank, value)
        with replacing(path) as file:
            file.write(text.encode())
        print(f"Wrote {path}")

    why = "" if preset or args.model else ", which runs on this machine, since no API key is set"
    print(f"\nThe model is {model}{why}. Next:\n")
    if not preset and not find_spec("mistralrs"):
        print(f"  {install.install_command('local')}")
    if Path(args.folder) != Path():
        print(f"  cd {shlex.quote(args.folder)}")
    print("  evalship run        # list the inputs that fail")
    print("  evalship baseline   # record how each case does; commit the file")
    print("  evalship gate       # after an edit: did anything break?")
    return 0
