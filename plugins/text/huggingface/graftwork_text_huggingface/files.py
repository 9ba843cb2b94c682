"""Helps transformers with a local directory's text files, which it reads only as bare UTF-8."""

import json
from codecs import BOM_UTF8
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

_EDITED_BY_HAND = (
    "config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
)
_TEXT_FILES = (*_EDITED_BY_HAND, "tokenizer.json", "chat_template.jinja")


@contextmanager
def without_byte_order_marks(directory: Path) -> Iterator[Path]:
    """The directory or, if an editor has marked one of its settings files, a clean view of it."""
    contents = {file.name: file.read_bytes() for file in _existing(directory, _EDITED_BY_HAND)}
    if not any(content.startswith(BOM_UTF8) for content in contents.values()):
        yield directory
        return
    with TemporaryDirectory(prefix="graftwork-") as parent:
        view = Path(parent, directory.resolve().name)
        view.mkdir()
        for entry in directory.resolve().iterdir():
            if entry.name in contents:
                (view / entry.name).write_bytes(contents[entry.name].removeprefix(BOM_UTF8))
            else:
                (view / entry.name).symlink_to(entry)
        yield view


def find_unreadable(directory: Path) -> str | None:
    """Names the file at fault, which transformers' own errors don't."""
    for file in _existing(directory, _TEXT_FILES):
        try:
            text = file.read_text(encoding="utf-8-sig")
            if file.suffix == ".json":
                json.loads(text)
        except UnicodeDecodeError:
            return f"{file} is not UTF-8. Save it in that encoding."
        except (OSError, ValueError) as error:
            return f"{file} can't be read: {error}. Repair it, or download it again."
    return None


def _existing(directory: Path, names: tuple[str, ...]) -> list[Path]:
    return [directory / name for name in names if (directory / name).is_file()]
