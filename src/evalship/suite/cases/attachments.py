"""The images and PDFs that a case names."""

import hashlib
import os
import re
import unicodedata
from functools import lru_cache
from pathlib import Path

from evalship.core.errors import UsageError
from evalship.core.files import reading
from evalship.suite.case import Attachment

MAX_BYTES = 32 * 2**20

# Providers refuse a file whose stated type is not its real one, so content counts before the name.
_TYPES = {
    "image/png": (rb"\x89PNG", [".png"]),
    "image/jpeg": (rb"\xff\xd8\xff", [".jpg", ".jpeg"]),
    "image/gif": (rb"GIF8", [".gif"]),
    "image/webp": (rb"(?s)RIFF....WEBP", [".webp"]),
    "application/pdf": (rb"%PDF-", [".pdf"]),
}


def attach(path: str | os.PathLike[str], folder: Path) -> Attachment:
    """Cases may come from anyone, so a path that leaves `folder`, by a link too, is refused."""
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
    """A path as typed on any system: Windows has backslashes, and macOS splits accents off."""
    portable = name.replace("\\", "/")
    forms = [name, *(unicodedata.normalize(form, portable) for form in ("NFC", "NFD"))]
    paths = (folder / form for form in forms)
    return next(filter(os.path.exists, paths), folder / portable)


@lru_cache(maxsize=4096)  # Many cases often ask about one document.
def _attachment(path: Path, version: tuple[int, int]) -> Attachment:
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
