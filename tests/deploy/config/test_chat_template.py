"""--chat-template: the files that it takes, and the one line for each that it does not."""

import pytest

from deploy.config.chat_template import MAX_TEMPLATE_CHARS, read_chat_template
from engine.model_loader.download import find_model
from router.openai.messages import Conversation
from router.text.prompt import chat_prompt
from router.text.tokenizer import Tokenizer
from tests.cluster.process import assert_refused, run_kvrelay
from tests.models import SMOLLM
from wire.errors import StartupError

TEMPLATE = """\
{% for m in messages %}
{% generation %}«{{ m.role }}»{% endgeneration %} {{ m.content | tojson }}
{% endfor %}
"""


def test_it_replaces_the_models_however_it_was_saved(tmp_path):
    file, texts = tmp_path / "chat.jinja", set()
    for encoding, newline in [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-8", "\r")]:
        file.write_text(TEMPLATE, encoding, newline=newline)
        texts.add(read_chat_template(str(file)))
    (text,) = texts
    tokenizer = Tokenizer(find_model(SMOLLM, with_weights=False), text)

    prompt = chat_prompt(
        Conversation(messages=[{"role": "user", "content": "Hi"}]).to_chat(), tokenizer, 99
    )

    assert tokenizer.continuation(prompt) == '«user» "Hi"\n'


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "cannot be read: No such file"),
        (b"\xef\xbb\xbf\r\n", "is empty"),
        (TEMPLATE.encode("cp1252"), "is not UTF-8"),
        (TEMPLATE.encode("utf-16"), "is not UTF-8"),
        ("{{ messages }}".encode("utf-16-le"), "is not UTF-8"),
        (b"a" * (MAX_TEMPLATE_CHARS + 1), "too large"),
        (b"\n{% for m in messages %}", "not valid Jinja: line 2: Unexpected end"),
        (b"{{ messages | nothing }}", "not valid Jinja: line 1: No filter"),
        (b"{{ messages }}{% break %}", "not valid Jinja: 'break' outside loop"),
        (b"{{ messages" + b"(" * 5000, "not valid Jinja"),
        (b"Not Found", "never uses `messages`"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_gets_one_line_that_names_the_flag(tmp_path, content, cause):
    if content is not None:
        (tmp_path / "t").write_bytes(content)

    with pytest.raises(StartupError, match=rf"\A--chat-template '.*/t' .*{cause}.*\Z"):
        read_chat_template(str(tmp_path / "t"))


@pytest.mark.parametrize("command", ["serve", "router --controller-address=127.0.0.1:1"])
def test_the_file_is_refused_before_the_model_is_looked_for(tmp_path, command):
    flags = ["--model=m", "--port=0", "--cluster-secret=s", f"--chat-template={tmp_path}"]
    assert_refused(run_kvrelay(*command.split(), *flags), "cannot be read: Is a directory")
