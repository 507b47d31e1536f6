"""The tools that Anthropic defines and a client runs.

A request names only their type, because Claude has learned their arguments. Other models have not.
"""

from typing import NamedTuple

from router.api.json_body import Json


class ClientToolSpec(NamedTuple):
    description: str
    input_schema: Json


def _string(description: str) -> Json:
    return {"type": "string", "description": description}


def _file_commands(more_commands: list[str], more_properties: Json, required: list[str]) -> Json:
    properties = {
        "command": {
            "type": "string",
            "enum": ["view", "create", "str_replace", "insert", *more_commands],
        },
        "path": _string("The file or folder."),
        "view_range": {
            "type": "array",
            "items": {"type": "integer"},
            "description": "For view: the first and last line, counted from 1.",
        },
        "file_text": _string("For create: the whole file."),
        "old_str": _string("For str_replace: text that the file has exactly once."),
        "new_str": _string("For str_replace: what replaces it."),
        "insert_line": {
            "type": "integer",
            "description": "For insert: the line to insert after, or 0 for the start.",
        },
        "insert_text": _string("For insert: the new lines."),
    }
    return {"type": "object", "properties": properties | more_properties, "required": required}


_BASH = ClientToolSpec(
    "Runs a command in a bash shell, which keeps its state between calls.",
    {
        "type": "object",
        "properties": {
            "command": _string("The command to run."),
            "restart": {"type": "boolean", "description": "True starts a new shell instead."},
        },
    },
)
_TEXT_EDITOR = ClientToolSpec(
    "Views, creates and edits text files.", _file_commands([], {}, ["command", "path"])
)
_MEMORY = ClientToolSpec(
    "Keeps notes between conversations, as files under /memories. View that folder first.",
    _file_commands(
        ["delete", "rename"],
        {
            "old_path": _string("For rename: the present path."),
            "new_path": _string("For rename: the new path."),
        },
        ["command"],
    ),
)

# By type, less its date.
CLIENT_TOOLS = {"bash": _BASH, "text_editor": _TEXT_EDITOR, "memory": _MEMORY}
