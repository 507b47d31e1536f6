"""Reads reasoning and tool calls out of a model's output, and writes grammars for them."""
