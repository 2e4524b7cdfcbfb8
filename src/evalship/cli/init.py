"""Write a working suite, its cases and a GitHub workflow. No file is overwritten.

  evalship init

The model is a cheap one from a provider whose key is set, or else a small local one. The
workflow goes in the root of the git repository that holds DIR, where GitHub looks for it.

Exit: 0 written, 2 bad usage.
"""

from argparse import ArgumentParser, Namespace
from pathlib import Path

_STARTER = Path(__file__).with_name("starter")


def arguments(parser: ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", nargs="?", default=".", help="the project")
    parser.add_argument("--model", help="provider:name to start with")


def main(args: Namespace) -> int:
    import json
    import os
    import re
    import shlex
    from importlib.util import find_spec

    from evalship.core import errors
    from evalship.core.files import read_text, replacing
    from evalship.core.settings import ModelSettings
    from evalship.providers import PRESETS, connect, default_model, setting

    model = connect(ModelSettings(args.model or default_model())).id
    preset = PRESETS.get(model.partition(":")[0])
    keys = preset.keys if preset else ()
    key = next(filter(setting, keys), keys[0] if keys else "")
    secrets = {key: f"secrets.{key}"} if key else {}
    addresses = re.findall(r"\$\{(\w+)\}", preset.url) if preset else []
    if preset and (setting(preset.url_env) or not preset.hosts):
        addresses.append(preset.url_env)
    variables = {name: f"vars.{name} || secrets.{name}" for name in addresses}
    url = errors.source() or ""
    is_fetchable = url.startswith("git+https://")  # CI can fetch from no other kind of source.

    folder = Path(args.folder).resolve()
    root = next((it for it in (folder, *folder.parents) if (it / ".git").exists()), folder)
    inside = folder.relative_to(root)
    name = re.sub(r"[^\w.]+", "-", "-".join(["evals", *inside.parts]))
    workflow = Path(os.path.relpath(root), f".github/workflows/{name}.yml")
    blanks = {
        "__MODEL__": model,
        "__NAME__": name,
        "__FOLDER__": json.dumps(inside.as_posix(), ensure_ascii=False),
        "__SOURCE__": url if is_fetchable else "${{ vars.EVALSHIP_SOURCE }}",
        "__EXTRAS__": "" if preset else "[local]",
        "__NEEDS_KEYS__": str(bool(key)).lower(),
        "          __SETTINGS__\n": "".join(
            f"          {variable}: ${{{{ {value} }}}}\n"
            for variable, value in (secrets | variables).items()
        ),
    }
    files = {it: Path(args.folder, "evals", it) for it in ("sentiment.eval.yaml", "sentiment.csv")}
    for source, path in (files | {"workflow.yml": workflow}).items():
        text = read_text(_STARTER / source)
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
        print(f"  {errors.install_command('local')}")
    if Path(args.folder) != Path():
        print(f"  cd {shlex.quote(args.folder)}")
    print("  evalship run        # list the inputs that fail")
    print("  evalship baseline   # record how each case does; commit the file")
    print("  evalship gate       # after an edit: did anything break?")

    needed = [*(f"secret    {it}" for it in secrets), *(f"variable  {it}" for it in variables)]
    if not is_fetchable:
        needed.append("variable  EVALSHIP_SOURCE, as git+https://HOST/OWNER/evalship@COMMIT")
    if needed:
        print("\nFor the workflow, set these in the repository's settings on GitHub:\n")
        print("\n".join(f"  {line}" for line in needed))
    return 0
