"""A tiny random model with a published chat template, and replies as its family writes them."""

import json
from typing import NamedTuple

import transformers
from tokenizers import AddedToken

from engine.model_loader.download import find_model
from tests.models import SMOLLM, save_tiny_model
from tests.router.templates import PUBLISHED, published

CONTEXT_TOKENS = 65_536
THOUGHT = "One step at a time."


class Call(NamedTuple):
    name: str
    arguments: dict[str, str]


def base_folder():
    """Its vocabulary makes an agent's prompt as long as a real model's would."""
    return find_model(SMOLLM, with_weights=False)


def save_model(folder, template):
    """Returns its tokenizer."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(base_folder())
    family = published(template)
    for marker, token_id in family.added_token_ids.items():
        is_special = token_id in family.special_token_ids
        token = AddedToken(marker, special=is_special, normalized=False)
        tokenizer.add_tokens([token], special_tokens=is_special)
    tokenizer.chat_template = PUBLISHED[template].read_text("utf-8")
    shape = {"hidden_size": 32, "num_attention_heads": 1, "num_key_value_heads": 1}
    shape |= {"num_hidden_layers": 1, "max_position_embeddings": CONTEXT_TOKENS}
    save_tiny_model(folder, "qwen3", vocab_size=len(tokenizer), **shape)
    tokenizer.save_pretrained(folder)
    return tokenizer


def _qwen3_8(reply, prompt):
    thought = f"{THOUGHT}\n</think>\n\n" if prompt.endswith("<think>\n") else ""
    if isinstance(reply, str):
        return thought + reply
    arguments = "".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in reply.arguments.items())
    return f"{thought}<tool_call>\n<function={reply.name}>\n{arguments}</function>\n</tool_call>"


def _gptoss(reply, _):
    thought = f"<|channel|>analysis<|message|>{THOUGHT}<|end|><|start|>assistant<|channel|>"
    if isinstance(reply, str):
        return f"{thought}final<|message|>{reply}"
    header = f"commentary to=functions.{reply.name} <|constrain|>json<|message|>"
    return f"{thought}{header}{json.dumps(reply.arguments)}<|call|>"


def _glm5(reply, prompt):
    thought = f"{THOUGHT}</think>" if prompt.endswith("<think>") else ""
    if isinstance(reply, str):
        return thought + reply
    arguments = "".join(
        f"<arg_key>{k}</arg_key><arg_value>{v}</arg_value>" for k, v in reply.arguments.items()
    )
    return f"{thought}<tool_call>{reply.name}{arguments}</tool_call>"


def _gemma4(reply, prompt):
    thought = f"<|channel>thought\n{THOUGHT}\n<channel|>" if "<|think|>" in prompt else ""
    if isinstance(reply, str):
        return thought + reply
    arguments = ",".join(f'{k}:<|"|>{v}<|"|>' for k, v in sorted(reply.arguments.items()))
    return f"{thought}<|tool_call>call:{reply.name}{{{arguments}}}<tool_call|>"


def _hermes(reply, _):
    if isinstance(reply, str):
        return reply
    return f"<tool_call>\n{json.dumps(reply._asdict())}\n</tool_call>"


# By template: what the model writes for an answer or a call, given its prompt. SmolLM2's template
# has no tool format, so it gets the built-in one.
WRITERS = {
    "qwen3_8": _qwen3_8,
    "gptoss": _gptoss,
    "glm5": _glm5,
    "gemma4": _gemma4,
    "smollm2": _hermes,
    "qwen3": _hermes,
}
