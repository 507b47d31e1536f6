"""A chat's tools as text, or as a template that trips over some schemas can print them."""

import json
from collections.abc import Sequence

from router.api.json_body import Json
from router.output_parsing.formats import CallFormat
from router.text.chat import ChatTool
from router.text.control_tokens import Markup
from router.text.history.calls import RESULT_END, RESULT_START
from router.text.template_format import TemplateFormat


def tool_list(tools: Sequence[ChatTool], template_format: TemplateFormat) -> list[str]:
    """The pieces of a system prompt, for a template that does not list tools."""
    lines = "\n".join(map(_described, tools))
    how = "To call a tool, write its name and arguments in exactly this form:"
    after = "Then end your turn."
    if not template_format.calls.reads_results:
        after += f" The result comes back between {RESULT_START} and {RESULT_END}."
    return [
        f"# Tools\n\nYou can call these tools. Their parameters are JSON schemas.\n\n{lines}",
        f"\n\n{how}\n\n",
        _example(template_format.call_format),
        f"\n\n{after} If you need no tool, answer in plain text.",
    ]


def _described(tool: ChatTool) -> str:
    fields = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    return as_text({key: value for key, value in fields.items() if value})


def _example(call_format: CallFormat) -> Markup:
    return Markup(call_format.written("tool_name", {"parameter_name": "value"}))


def printable_tool(tool: ChatTool) -> Json:
    """Templates expect a description and properties, and join parts of a schema as text."""
    parameters = {"type": "object", "properties": {}} | _printable(tool.parameters)
    fields = {"description": tool.description, "parameters": parameters}
    return tool.for_template | {"function": tool.for_template["function"] | fields}


def _printable(given: object) -> Json:
    schema = dict(given) if isinstance(given, dict) else {}
    if schema.get("description"):
        schema["description"] = as_text(schema["description"])
    if "default" in schema and (schema.get("enum") or schema.get("oneOf")):
        schema["default"] = as_text(schema["default"])
    if not isinstance(schema.get("required", []), list):  # in draft 3, a property's own flag
        del schema["required"]
    if isinstance(schema.get("properties"), dict):
        schema["properties"] = {name: _printable(s) for name, s in schema["properties"].items()}
    if isinstance(schema.get("oneOf"), list):
        schema["oneOf"] = list(map(_printable, schema["oneOf"]))
    if "items" in schema:
        schema["items"] = _printable(schema["items"])
    return schema


def as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
