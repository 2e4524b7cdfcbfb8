"""Write a working suite, its cases and a GitHub workflow. No file is overwritten.

  evalship init

The model is a cheap one from a provider whose key is set, or else a small local one. A project
that already has suites gets only the workflow, with the keys that they need. The workflow goes
in the root of the git repository that holds DIR, where GitHub looks for it.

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
    from evalship.providers import connect, default_model
    from evalship.suite import suites_under

    model = connect(ModelSettings(args.model or default_model())).id
    is_local = model.startswith("local:")
    suites = suites_under(Path(args.folder, "evals"))
    secrets, variables, extras = _needs(suites, model)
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
        "__EXTRAS__": f"[{','.join(extras)}]" if extras else "",
        "__NEEDS_KEYS__": str(bool(secrets)).lower(),
        "          __SETTINGS__\n": "".join(
            [f"          {it}: ${{{{ secrets.{it} }}}}\n" for it in secrets]
            + [f"          {it}: ${{{{ vars.{it} || secrets.{it} }}}}\n" for it in variables]
        ),
    }
    starter = () if suites else ("sentiment.eval.yaml", "sentiment.csv")
    files = {it: Path(args.folder, "evals", it) for it in starter}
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

    if suites:
        print(f"Kept  {Path(args.folder, 'evals')}, which has suites already\n\nNext:\n")
    else:
        why = ", which runs on this machine, since no API key is set"
        print(f"\nThe model is {model}{why if is_local and not args.model else ''}. Next:\n")
    if "local" in extras and not find_spec("mistralrs"):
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


def _needs(suites: list[Path], model: str) -> tuple[list[str], list[str], list[str]]:
    """The secrets, variables and extras that CI needs for these suites, or else for this model."""
    from importlib.util import find_spec

    from evalship.core.environment import references
    from evalship.providers import PRESETS, setting
    from evalship.suite import Sources

    first = model.partition(":")[0]
    providers = set() if suites else {first}
    secrets: set[str] = set()
    extras = set()
    for source in (Sources(path, {}) for path in suites):
        named, read = source.needs()
        providers |= named
        secrets |= read
        if "similar" in str(source.data.get("checks")):
            extras.add("semantic")
        if "target" in source.data:
            # The app may call a provider, and send spans, without the suite's saying so.
            providers |= {first} - {"local"}
            if find_spec("opentelemetry") and find_spec("opentelemetry.sdk"):
                extras.add("otel")
    variables = []
    for preset in (it for name, it in PRESETS.items() if name in providers):
        secrets.update(list(filter(setting, preset.keys))[:1] or preset.keys[:1])
        variables += references(preset.url)
        if setting(preset.url_env) or not preset.hosts:
            variables.append(preset.url_env)
    variables = [name for name in variables if name not in secrets]
    return sorted(secrets), variables, sorted(extras | providers & {"local"})
