"""Replaces the images, sounds and files that tools return with notes, so that agents can go on."""

import re
from typing import Any

from router.text.chat import omitted_note

MEDIA_KINDS = {
    **dict.fromkeys(("image_url", "input_image", "image", "image_embeds"), "image"),
    **dict.fromkeys(("input_audio", "audio_url"), "audio"),
    **dict.fromkeys(("video_url", "input_video"), "video"),
    **dict.fromkeys(("file", "input_file"), "file"),
}
_CAPTION = re.compile(r"Attached [\w()]{1,20} from tool result")


def with_notes_for_media(messages: list[Any]) -> list[Any]:
    """Takes them as they were sent, and leaves whatever is malformed for validation.

    OpenAI allows only text in a tool's message, so agents send its media in a user's message:
    right after the results, or under a caption.
    """
    noted = list(messages)
    follows_results = False
    for at, message in enumerate(messages):
        if not isinstance(message, dict):
            continue
        role, parts = message.get("role"), message.get("content")
        parts = parts if isinstance(parts, list) else []
        is_from_tool = role in ("tool", "function")
        if role == "user" and any(map(_kind_of, parts)):
            is_from_tool = follows_results or _is_caption(parts[0])
        if is_from_tool and parts:
            noted[at] = message | {"content": list(map(_as_text, parts))}
        follows_results = is_from_tool
    return noted


def _kind_of(part: object) -> str | None:
    kind = part.get("type") if isinstance(part, dict) else None
    return MEDIA_KINDS.get(kind) if isinstance(kind, str) else None


def _is_caption(part: object) -> bool:
    text = part.get("text") if isinstance(part, dict) else None
    return isinstance(text, str) and bool(_CAPTION.match(text))


def _as_text(part: object) -> object:
    return {"type": "text", "text": omitted_note(kind)} if (kind := _kind_of(part)) else part
