"""The request bodies, their checks, and their conversion to a `GenerationRequest`."""

from typing import Any, Literal

from pydantic import Field, field_validator

from router.anthropic.blocks import TextBlocks, lines
from router.anthropic.history import AnyTurn, EffortConfig, SystemMessageParam, chat_messages
from router.anthropic.offered_tools import OfferedTools
from router.anthropic.tools import AnthropicToolChoice, AnyTool, DefinedTool
from router.api.bounds import (
    MAX_CONTENT_PARTS,
    MAX_MESSAGES,
    MAX_TOOLS,
    CacheSalt,
    Int64,
    StopStrings,
    check_distinct,
)
from router.api.defaults import Probability, RepetitionPenalty, Temperature, TopK
from router.api.errors import ApiError
from router.api.fields import JsonObject
from router.api.hints import HintedBody
from router.api.request import GenerationParams, GenerationRequest
from router.json_schema.rules import OutputConstraint, Schema
from router.text.chat import Chat, ChatMessage, ReasoningEffort

# A thinking budget costs a grammar, which is wasted where it leaves less than this for the answer.
# Claude Code's budget is `max_tokens` less one.
_MIN_ANSWER_TOKENS = 16


class ThinkingConfig(JsonObject):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: int | None = Field(None, ge=0, lt=2**31)
    display: Literal["summarized", "omitted", "updates", "titles"] = "summarized"


class JsonOutputFormat(JsonObject):
    type: Literal["json_schema"]
    json_schema: dict[str, Any] = Field(alias="schema")


class OutputConfig(EffortConfig):
    format: JsonOutputFormat | None = None


class CountTokensBody(JsonObject):
    """The fields that make up the prompt."""

    model: str | None = None
    system: TextBlocks = Field([], max_length=MAX_CONTENT_PARTS)
    messages: list[AnyTurn] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    tools: list[AnyTool] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: AnthropicToolChoice = AnthropicToolChoice(type="auto")
    thinking: ThinkingConfig = ThinkingConfig(type="disabled")
    output_config: OutputConfig = OutputConfig()
    output_format: JsonOutputFormat | None = None  # the older place of `output_config.format`
    chat_template_kwargs: dict[str, Any] = Field({})

    @field_validator("messages", mode="before")
    @classmethod
    def _bound_blocks(cls, messages: object) -> object:
        if isinstance(messages, list) and _count_blocks(messages) > MAX_CONTENT_PARTS:
            raise ValueError(f"There should be at most {MAX_CONTENT_PARTS} content blocks")
        return messages

    @field_validator("tools")
    @classmethod
    def _distinct(cls, tools: list[AnyTool]) -> list[AnyTool]:
        check_distinct(tool.name for tool in tools if isinstance(tool, DefinedTool))
        return tools

    def to_chat(self) -> Chat:
        choice = self.tool_choice
        tools = OfferedTools(self.tools, choice.forced_name)
        messages = list(chat_messages(self.messages, tools))
        callable_names = tools.finish()
        if messages and messages[-1].role == "assistant" and _is_empty(messages[-1]):
            messages.pop()  # an empty prefill
        if not messages:
            raise ApiError(400, "messages: No message has any content.", "messages")
        last = messages[-1]
        if system := lines(block.text for block in self.system):
            messages.insert(0, ChatMessage("system", system, param="system"))
        return Chat(
            messages=messages,
            tools=tools.listed,
            unlisted_tools=tools.unlisted,
            tool_mode=choice.mode,
            tool_names=callable_names,
            parallel_tool_calls=not choice.disable_parallel_tool_use,
            output_constraint=self._output_constraint(),
            reasoning_effort=self._effort(),
            template_kwargs=self.chat_template_kwargs,
            continue_final_message=(
                last.role == "assistant" and bool(last.content) and not last.tool_calls
            ),
        )

    def _effort(self) -> ReasoningEffort:
        """Claude Code turns thinking off by leaving that field out, and still sends an effort."""
        if self.thinking.type == "disabled":
            return "none"
        later = (
            turn.output_config for turn in self.messages if isinstance(turn, SystemMessageParam)
        )
        stated = [config.effort for config in (self.output_config, *later) if config.effort]
        return stated[-1] if stated else "high"  # Anthropic's default

    def _output_constraint(self) -> OutputConstraint | None:
        if self.output_format and self.output_config.format:
            message = "output_format: Give either this or output_config.format."
            raise ApiError(400, message, "output_format")
        if (given := self.output_format or self.output_config.format) is None:
            return None
        param = "output_format" if self.output_format else "output_config.format"
        return OutputConstraint(Schema(given.json_schema, strict=True), param)


class MessagesBody(CountTokensBody, HintedBody):
    max_tokens: int = Field(ge=0)  # 0 only fills the cache
    stream: bool = False
    stop_sequences: StopStrings = Field([])
    temperature: Temperature = 1.0
    top_p: Probability = 1.0
    top_k: TopK = 0
    min_p: Probability = 0.0
    repetition_penalty: RepetitionPenalty = 1.0
    seed: Int64 | None = None
    cache_salt: CacheSalt = ""
    priority: Int64 = 0

    def to_request(self) -> GenerationRequest:
        chat, budget_tokens = self.to_chat(), self.thinking.budget_tokens
        if chat.continue_final_message and (constraint := chat.output_constraint):
            cause = "A format cannot follow a final assistant message"
            raise ApiError(400, f"{constraint.param}: {cause}.", constraint.param)
        binds = budget_tokens is not None and self.max_tokens - budget_tokens >= _MIN_ANSWER_TOKENS
        if binds and self.thinking.type != "disabled":
            chat = chat._replace(thinking_budget_tokens=budget_tokens)
        params = GenerationParams(
            prompt_param="messages",
            max_tokens_param="max_tokens",
            stream=self.stream,
            max_tokens=self.max_tokens,
            clamps_max_tokens=True,
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=self.top_k,
            min_p=self.min_p,
            repetition_penalty=self.repetition_penalty,
            seed=self.seed,
            stop=list(filter(None, self.stop_sequences)),
            cache_salt=self.cache_salt,
            priority=self.priority,
        )
        return GenerationRequest(self.model, chat, params, self._hints)


def _is_empty(message: ChatMessage) -> bool:
    return not (message.content or message.reasoning or message.tool_calls)


def _count_blocks(holders: list[Any]) -> int:
    """In unchecked messages or blocks, and at any depth."""
    count = 0
    for holder in holders:
        if isinstance(holder, dict):
            source = holder.get("source")
            for content in (
                holder.get("content"),
                isinstance(source, dict) and source.get("content"),
            ):
                count += len(content) + _count_blocks(content) if isinstance(content, list) else 0
    return count
