"""`reasoning_effort`, and the variables by which templates control thinking."""

import pytest

from tests.router.templates import published, tokenizer_for
from tests.router.text.chats import text, user

HI = user("Hi")
ON, OFF = {"enable_thinking": True}, {"enable_thinking": False}


def level(effort):
    return {"reasoning_effort": effort}


# What "none", "low" and "xhigh" come to.
SWITCHES = {
    "qwen3": [OFF, {}, {}],
    "gemma4_v10": [{}, ON, ON],
    "smollm3": [OFF, {}, {}],
    "deepseekv3_v6": [{}, {"thinking": True}, {"thinking": True}],
    "deepseekv4_1_flash": [{"thinking_mode": "chat"}, level("low"), level("max")],
    "qwen3_8": [OFF, level("low"), level("xhigh")],
    "glm5_2": [OFF, level("high"), level("max")],
    "glm5_3": [level("low"), level("low"), level("max")],
    "gptoss": [level("low"), level("low"), level("high")],
    "mistral_medium_3_5": [level("none"), level("high"), level("high")],
    "nemotron_3_super": [OFF, {"low_effort": True}, {}],
    "nemotron_3_ultra": [OFF, {"medium_effort": True}, {}],
    "muse_glimmer": [{"reasoning_strength": value} for value in ("low", "low", "high")],
}


@pytest.mark.parametrize("name", SWITCHES)
def test_an_effort_sets_the_templates_own_switch(name):
    tokenizer = published(name)
    prompts = [text(tokenizer, HI, reasoning_effort=e) for e in ("none", "low", "xhigh")]
    assert prompts == [text(tokenizer, HI, template_kwargs=kwargs) for kwargs in SWITCHES[name]]
    assert prompts[0] != prompts[-1]


def test_the_switches_of_minimax_m3_and_kimi_k3():
    modes = tokenizer_for("{{ {'enabled': 'on', 'disabled': 'off'}.get(thinking_mode, 'auto') }}")
    levels = tokenizer_for(
        "{{ thinking }} {{ thinking_effort }}"
        "{{ 1 / 0 if thinking_effort | default('max') not in ('low', 'high', 'max') }}"
    )
    for effort, mode, written in (
        (None, "auto", " "),
        ("none", "off", "False low"),
        ("medium", "on", "True high"),
    ):
        assert text(modes, HI, reasoning_effort=effort) == mode
        assert text(levels, HI, reasoning_effort=effort) == written


def test_template_kwargs_win_and_a_template_without_a_switch_takes_any_effort():
    for name, effort, kwargs in (
        ("qwen3", "high", OFF),
        ("gptoss", "high", level("low")),
        ("deepseekv4_1_flash_1017", "high", {"thinking": False}),
        ("smollm2", "none", {}),
    ):
        tokenizer = published(name)
        expected = text(tokenizer, HI, template_kwargs=kwargs)
        assert text(tokenizer, HI, template_kwargs=kwargs, reasoning_effort=effort) == expected
