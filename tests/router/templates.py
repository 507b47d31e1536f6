"""Published chat templates, from the `trl` package, each with a vocabulary of bytes."""

import functools
import re
import sys
import tempfile
from pathlib import Path

from tokenizers import AddedToken

from router.text.tokenizer import Tokenizer
from tests.models import _byte_tokenizer

_FOLDER = Path(sys.prefix, "trl/trl/chat_templates")
# Those named _training are trl's own variants.
PUBLISHED = {p.stem: p for p in sorted(_FOLDER.glob("*.jinja")) if "_training" not in p.stem}
assert PUBLISHED, "scripts/setup dev installs the templates"

_SPECIAL = re.compile(
    r"<\|[\w\"]+\|?>|<\w+\|>|<｜(?!DSML)[^<>｜\s]+｜>|｜DSML｜|\[/?[A-Z_]{4,}\]|\]<\]minimax\[>\["
)
_ADDED = re.compile(
    r"</?(?:think|mm:think|(?:minimax:)?tool_call|tool_response|arg_key|arg_value)>"
)
_folders = tempfile.TemporaryDirectory()


@functools.cache
def tokenizer_for(source):
    """Its markers are tokens, as in the family's own vocabulary."""
    tokenizer = _byte_tokenizer()
    unwritten = "<|constrain|>" * ("<|channel|>" in source)  # by the template, but not by the model
    for pattern, is_special in ((_SPECIAL, True), (_ADDED, False)):
        markers = sorted(set(pattern.findall(source + unwritten)))
        tokens = [AddedToken(marker, special=is_special, normalized=False) for marker in markers]
        tokenizer.add_tokens(tokens, special_tokens=is_special)
    tokenizer.chat_template = source
    folder = Path(tempfile.mkdtemp(dir=_folders.name))
    tokenizer.save_pretrained(folder)
    return Tokenizer(folder)


def published(name):
    return tokenizer_for(PUBLISHED[name].read_text("utf-8"))
