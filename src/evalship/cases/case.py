"""One golden case, with its retrieved chunks and attached files."""

import hashlib
import os
import re
import unicodedata
from collections.abc import Iterable, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

from msgspec import Struct

from evalship.core.errors import UsageError
from evalship.core.files import reading
from evalship.core.jsontext import Json
from evalship.core.request import Chunk

_TEXT = ("text", "content", "page_content")
_FIELDS = ("id", *_TEXT)

MAX_BYTES = 32 * 2**20  # Of one attached file.

# Providers refuse a file with the wrong media type, so its first bytes outrank its suffix.
_TYPES = {
    "image/png": (rb"\x89PNG", [".png"]),
    "image/jpeg": (rb"\xff\xd8\xff", [".jpg", ".jpeg"]),
    "image/gif": (rb"GIF8", [".gif"]),
    "image/webp": (rb"(?s)RIFF....WEBP", [".webp"]),
    "application/pdf": (rb"%PDF-", [".pdf"]),
}


class Attachment(Struct, frozen=True):
    """An image or PDF that goes with a case. It is read only when the case runs."""

    path: str
    media_type: str
    digest: str


class Header(Struct, frozen=True):
    """The columns of a case's row, for messages."""

    names: tuple[str, ...] = ()
    fields: dict[str, str] = {}  # The column that each field is read from.
    is_table: bool = False


_EMPTY_HEADER = Header()


class Turn(Struct, frozen=True):
    """What the user says at one turn of a script, and what the answer is checked with."""

    user: str
    expect: Any = None
    checks: tuple[Any, ...] = ()  # As written.


class Case(Struct):
    """An input and, usually, its right answer."""

    id: str
    input: Any = None  # Text, chat messages or a mapping of variables.
    expect: Any = None
    vars: Json = {}  # Every other column.
    context: tuple[Chunk, ...] = ()
    files: tuple[Attachment, ...] = ()
    tags: tuple[str, ...] = ()
    critical: bool = False
    checks: tuple[Any, ...] = ()  # As written.
    where: str = ""  # "file:line", for messages.
    semicolons: bool = False  # Its table is separated by semicolons, so 1,250 may mean 1.25.
    # The fields that were taken from another tool's column, and the variables that were taken from
    # a JSON `input` cell. No id depends on these.
    inferred: tuple[str, ...] = ()
    header: Header = _EMPTY_HEADER
    turns: tuple[Turn, ...] = ()  # Only in a scripted conversation.

    @property
    def has_script(self) -> bool:
        """Whether it lists `turns`. A lone `input` in a scripted suite is a turn too."""
        return bool(self.turns) and isinstance(self.input, list)

    @property
    def expects(self) -> list[Any]:
        """The `expect` of each turn, and last its own."""
        return [*(turn.expect for turn in self.turns), self.expect]

    @property
    def given(self) -> Any:
        """The input, or the variables of a case that has none."""
        return self.vars if self.input is None else self.input


def to_chunks(value: object) -> tuple[Chunk, ...]:
    """From a text, a list of texts or of `{id, text}`, or a mapping from ids to texts."""
    if value is None:
        return ()
    if isinstance(value, str):
        return (Chunk(value),) if value.strip() else ()
    if isinstance(value, Mapping):
        if any(name in value for name in _FIELDS):
            return (_chunk(value),)
        return tuple(_chunk({"id": name, "text": text}) for name, text in value.items())
    if isinstance(value, Iterable) and not hasattr(value, "page_content"):
        return tuple(map(_chunk, value))
    return (_chunk(value),)


def chunks_as_data(context: Iterable[Chunk]) -> list[Any]:
    """Chunks as a case gives them: texts, or {"id", "text"}."""
    return [{"id": chunk.id, "text": chunk.text} if chunk.id else chunk.text for chunk in context]


def _chunk(item: Any) -> Chunk:
    if isinstance(item, Chunk):
        return item
    if isinstance(item, str | int | float):
        return Chunk(str(item))
    # A retriever's own objects, such as LangChain's documents, have these names as attributes.
    fields = item if isinstance(item, Mapping) else {k: getattr(item, k, None) for k in _FIELDS}
    for name in _TEXT:
        if isinstance(text := fields.get(name), str):
            return Chunk(text, None if fields.get("id") in (None, "") else str(fields["id"]))
    raise UsageError(
        "a chunk of the context has no text. Give each chunk as a text, or as {id, text}."
    )


def attach(path: str | os.PathLike[str], folder: Path) -> Attachment:
    """Cases may be untrusted, so a file outside `folder` is refused, even through a symlink."""
    name = os.fspath(path)
    if "://" in name or not name.isprintable():
        raise UsageError(f"{name!r} is not a path. Save the file below the suite's folder.")
    with reading(Path(name)):
        found = Path(os.path.realpath(locate(name, folder)))
        if not found.is_relative_to(folder.resolve()):
            raise UsageError(f'"{name}" is outside the suite\'s folder. Move it below {folder}.')
        if not found.is_file():
            raise UsageError(f'there is no file "{name}". Paths start at {folder}.')
        status = found.stat()
        if not 0 < status.st_size <= MAX_BYTES:
            raise UsageError(f'"{name}" is empty or over {MAX_BYTES // 2**20} MB. Replace it.')
        return _attachment(found, (status.st_mtime_ns, status.st_size))


def locate(name: str, folder: Path) -> Path:
    """Find a path typed on any system: Windows has backslashes, and macOS decomposes accents."""
    portable = name.replace("\\", "/")
    forms = [name, *(unicodedata.normalize(form, portable) for form in ("NFC", "NFD"))]
    paths = (folder / form for form in forms)
    return next(filter(os.path.exists, paths), folder / portable)


@lru_cache(maxsize=4096)  # Many cases often ask about one document.
def _attachment(path: Path, version: tuple[int, int]) -> Attachment:
    """`version` is only part of the cache key, so that a changed file is read again."""
    with path.open("rb") as file:
        start = file.read(12)
        kinds = [kind for kind, (magic, _) in _TYPES.items() if re.match(magic, start)]
        kinds += [kind for kind, (_, ends) in _TYPES.items() if path.suffix.lower() in ends]
        if not kinds:
            raise UsageError(
                f'"{path.name}" is not a PNG, JPEG, GIF, WebP or PDF file. '
                "Convert it, or put its text in the case."
            )
        file.seek(0)
        return Attachment(str(path), kinds[0], hashlib.file_digest(file, "sha256").hexdigest())
