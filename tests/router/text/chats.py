"""Neutral chats, and their prompts as text."""

import json

from router.text.chat import Chat, ChatMessage, ChatTool, ChatToolCall
from router.text.prompt import chat_prompt


def system(text):
    return ChatMessage("system", text)


def user(text):
    return ChatMessage("user", text)


def answer(text, *calls, reasoning=""):
    return ChatMessage("assistant", text, reasoning, tool_calls=calls)


def call(call_id, text="?", name="read"):
    return ChatToolCall(call_id, name, json.dumps({"path": text}, ensure_ascii=False))


def result(call_id, text):
    return ChatMessage("tool", text, tool_call_id=call_id)


def tool(name, **fields):
    written = {"type": "function", "function": {"name": name} | fields}
    return ChatTool(
        name, fields.get("description", ""), fields.get("parameters", {}), False, written
    )


_PATH = {"type": "object", "properties": {"path": {"type": "string", "description": "Its name"}}}
READ = tool("read", description="Reads a file", parameters=_PATH | {"required": ["path"]})


def tokens(tokenizer, *messages, tools=(), **fields):
    chat = Chat(messages, tools, "auto", None, True, None, None, {})._replace(**fields)
    return chat_prompt(chat, tokenizer, 131_072)


def text(tokenizer, *messages, **fields):
    return tokenizer.beginning(tokens(tokenizer, *messages, **fields))
