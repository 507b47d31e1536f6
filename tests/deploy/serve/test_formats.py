"""What start-up says of the model's chat template."""

from deploy.serve.formats import describe_formats
from tests.router.templates import published, tokenizer_for


def test_the_formats_are_named_and_so_is_their_absence():
    for tokenizer, line in [
        (published("qwen3"), "Tool calls: hermes format. Reasoning: <think> to </think>."),
        (published("gptoss"), "Tool calls: harmony format. Reasoning: the analysis channel."),
        (
            tokenizer_for("{{ messages[0].content }}"),
            "Tool calls: built-in format, since the chat template has no known one. "
            "Reasoning: none.",
        ),
    ]:
        assert describe_formats(tokenizer) == line
    assert describe_formats(tokenizer_for("")).startswith("No chat template")
