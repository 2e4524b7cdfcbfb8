"""Where this copy of evalship came from. An extra must come from there too."""

import re

import msgspec


def source() -> str | None:
    """The git or wheel URL that it was installed from, without any login. None for a clone."""
    from importlib.metadata import distributions

    found = next(iter(distributions(name="evalship")), None)
    origin = msgspec.json.decode((found and found.read_text("direct_url.json")) or "{}")
    url = re.sub(r"^(https?://)[^/]*@", r"\1", origin.get("url", ""))
    if "vcs_info" in origin:
        return f"git+{url}@{origin['vcs_info']['commit_id']}"
    return url if "archive_info" in origin else None


def install_command(extra: str) -> str:
    if url := source():
        return f'pip install "evalship[{extra}] @ {url}"'
    return f'pip install ".[{extra}]"   # in your clone of evalship'
