"""A chat's fields that switch reasoning on, limit it or hide it, in each server's spelling."""

import re
from typing import Annotated, Literal

from pydantic import Field

from router.api.fields import JsonObject
from router.api.json_body import Json
from router.text.chat import ReasoningEffort

_UNLIMITED = -1
_BudgetTokens = Annotated[int, Field(ge=_UNLIMITED, lt=2**63)]
# SGLang's clients name a logits processor by the hex of a pickle, which is never loaded here.
_MODULE_HEX = b"sglang.srt.sampling.custom_logit_processor".hex()
_CLASS_END_HEX = b"ThinkingBudgetLogitProcessor".hex()
_BUDGET_PROCESSOR = re.compile(
    rf'\{{"callable": ?"\w{{,64}}{_MODULE_HEX}\w{{,64}}{_CLASS_END_HEX}\w{{,32}}"\}}'
)


class ThinkingSwitch(JsonObject):
    """As in Anthropic's, DeepSeek's and Z.ai's APIs."""

    type: Literal["enabled", "disabled", "adaptive"] | None = None
    budget_tokens: _BudgetTokens = _UNLIMITED


class ReasoningOptions(JsonObject):
    """As in OpenRouter's API."""

    effort: ReasoningEffort | None = None
    enabled: bool | None = None
    max_tokens: _BudgetTokens = _UNLIMITED
    exclude: bool = False


class CustomParams(JsonObject):
    thinking_budget: _BudgetTokens = _UNLIMITED


class ReasoningFields(JsonObject):
    reasoning_effort: ReasoningEffort | None = None
    reasoning: ReasoningOptions = ReasoningOptions()
    thinking: ThinkingSwitch = ThinkingSwitch()
    enable_thinking: bool | None = None
    include_reasoning: bool = True
    thinking_token_budget: _BudgetTokens = _UNLIMITED
    thinking_budget: _BudgetTokens = _UNLIMITED
    thinking_budget_tokens: _BudgetTokens = _UNLIMITED
    reasoning_budget: _BudgetTokens = _UNLIMITED
    max_thinking_tokens: _BudgetTokens = _UNLIMITED
    custom_params: CustomParams = CustomParams()

    @property
    def effort(self) -> ReasoningEffort | None:
        """A switch that is off wins, since clients go on sending their usual effort beside it."""
        is_thinking = self.thinking.type and self.thinking.type != "disabled"
        switches = is_thinking, self.reasoning.enabled, self.enable_thinking
        if False in switches:
            return "none"
        return (
            self.reasoning_effort or self.reasoning.effort or ("medium" if any(switches) else None)
        )

    @property
    def budget_tokens(self) -> int | None:
        budgets = (
            self.thinking_token_budget,
            self.thinking_budget,
            self.thinking_budget_tokens,
            self.reasoning_budget,
            self.max_thinking_tokens,
            self.custom_params.thinking_budget,
            self.thinking.budget_tokens,
            self.reasoning.max_tokens,
        )
        return min((budget for budget in budgets if budget != _UNLIMITED), default=None)

    @property
    def hides_reasoning(self) -> bool:
        return self.reasoning.exclude or not self.include_reasoning


def names_budget_processor(body: Json) -> bool:
    """Whether its `custom_logit_processor` only enforces `custom_params.thinking_budget`."""
    processor = body.get("custom_logit_processor")
    return isinstance(processor, str) and bool(_BUDGET_PROCESSOR.fullmatch(processor))
