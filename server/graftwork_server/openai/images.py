"""Takes the images out of a chat, and leaves marks for its template to spell."""

from collections.abc import Mapping, Sequence
from typing import Any

from graftwork_server.errors import FieldError

Message = dict[str, Any]


def split_images(messages: Sequence[Message]) -> tuple[list[Message], list[str]]:
    """The messages with `{"type": "image"}` for each `image_url` part, and the parts' URLs."""
    urls: list[str] = []

    def mark(part: Any, where: str) -> Any:
        if not isinstance(part, Mapping) or part.get("type") not in ("image_url", "image"):
            return part
        image = part.get("image_url")
        url = image.get("url") if isinstance(image, Mapping) else image
        if not url or not isinstance(url, str):
            raise FieldError(
                where, 'must be like {"type": "image_url", "image_url": {"url": URL}}.'
            )
        urls.append(url)
        return {"type": "image"}

    marked = []
    for index, message in enumerate(messages):
        if isinstance(parts := message.get("content"), list):
            where = f"messages[{index}].content"
            message = message | {"content": [mark(p, f"{where}[{i}]") for i, p in enumerate(parts)]}
        marked.append(message)
    return marked, urls
