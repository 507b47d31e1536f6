"""Writes the grammars, in llguidance's Lark, that hold output to a model's formats."""
