"""The request bodies, their checks, and their conversion to a `GenerationRequest`."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, TypeAdapter, field_validator, model_validator

from router.api.bounds import CacheSalt, Int64, StopString, StopStrings
from router.api.defaults import (
    Probability,
    RepetitionPenalty,
    Temperature,
    TopK,
    validated_with_defaults,
)
from router.api.errors import ApiError
from router.api.fields import JsonObject
from router.api.hints import HintedBody
from router.api.json_body import json_object
from router.api.request import GenerationParams, GenerationRequest, TextPrompts, Truncation
from router.api.unsupported import (
    CHAT_ONLY_OPTIONS,
    UNSUPPORTED_OPTIONS,
    is_same,
    refuse_unsupported,
    unsupported,
)
from router.openai.messages import Conversation
from router.openai.reasoning import names_budget_processor
from router.openai.structured_outputs import ConstraintFields

MAX_CHOICES_EACH = 128
MAX_CHOICES = 512  # of all a request's prompts
MAX_BIASED_TOKENS = 4096
MAX_STOP_TOKEN_IDS = 1024
MAX_TOP_LOGPROBS = 20
DEFAULT_COMPLETION_TOKENS = 16  # a chat's default is all that fits

# `fail_fast` keeps a list of a million wrong items from making a million errors.
_TokenIds = Annotated[list[int], Field(fail_fast=True)]
_TOKEN_IDS = TypeAdapter(_TokenIds)
_Prompts = str | list[int] | list[str] | list[list[int]] | None
_Bias = Annotated[float, Field(ge=-100, le=100)]
_TOKEN_KEY = "^[0-9]{1,10}$"
_GivenBiases = Annotated[
    dict[str, _Bias],
    Field(
        max_length=MAX_BIASED_TOKENS, json_schema_extra={"propertyNames": {"pattern": _TOKEN_KEY}}
    ),
]


class StreamOptions(JsonObject):
    include_usage: bool = False


class TruncationFields(JsonObject):
    truncate_prompt_tokens: int | None = Field(None, ge=-1, json_schema_extra={"not": {"const": 0}})
    truncation_side: Literal["left", "right"] = "left"

    @field_validator("truncate_prompt_tokens")
    @classmethod
    def _keeps_some(cls, tokens: int) -> int:
        if tokens == 0:
            raise ValueError("Input should be at least 1, or -1 for as many as fit")
        return tokens

    @property
    def truncation(self) -> Truncation | None:
        if (tokens := self.truncate_prompt_tokens) is None:
            return None
        return Truncation(None if tokens == -1 else tokens, self.truncation_side)


class Body(ConstraintFields, TruncationFields, HintedBody):
    """What both endpoints take."""

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: int = Field(1, ge=1, le=MAX_CHOICES_EACH)
    min_tokens: int = Field(0, ge=0, lt=2**31)
    max_tokens: int | None = Field(None, ge=0)
    max_completion_tokens: int | None = Field(None, ge=1)
    temperature: Temperature = 1.0
    top_p: Probability = 1.0
    top_k: TopK = 0
    min_p: Probability = 0.0
    presence_penalty: float = Field(0.0, ge=-2, le=2)
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    repetition_penalty: RepetitionPenalty = 1.0
    logit_bias: dict[int, _Bias] = Field({})
    prompt_logprobs: int | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS)
    echo: bool = False
    seed: Int64 | None = None
    stop: StopStrings = Field([])
    stop_token_ids: _TokenIds = Field([], max_length=MAX_STOP_TOKEN_IDS)
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = False
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    cache_salt: CacheSalt = ""
    priority: Int64 = 0
    # SGLang's names for `min_tokens` and `include_stop_str_in_output`.
    min_new_tokens: int = Field(0, ge=0, lt=2**31)
    no_stop_trim: bool = False

    @field_validator("stop", mode="before", json_schema_input_type=StopString | StopStrings)
    @classmethod
    def _as_list(cls, stop: object) -> object:
        return [stop] if isinstance(stop, str) else stop

    @field_validator("stop")
    @classmethod
    def _without_empty(cls, stops: list[str]) -> list[str]:
        return list(filter(None, stops))

    @field_validator("logit_bias", mode="before", json_schema_input_type=_GivenBiases)
    @classmethod
    def _by_token_id(cls, bias: object) -> object:
        if not isinstance(bias, dict):
            return bias
        if len(bias) > MAX_BIASED_TOKENS:
            raise ValueError(f"There should be at most {MAX_BIASED_TOKENS} tokens")
        if not all(re.fullmatch(_TOKEN_KEY, key) for key in bias):
            raise ValueError("Each key should be a token id")
        return {int(key): value for key, value in bias.items()}

    @model_validator(mode="after")
    def _wants_something(self) -> Self:
        if self.asked_tokens == 0 and not self.echo:
            raise ApiError(
                400, "max_tokens: Input should be at least 1, unless with echo.", "max_tokens"
            )
        return self

    @model_validator(mode="after")
    def _options_go_together(self) -> Self:
        if self.prompt_logprobs is not None and self.stream:
            raise unsupported("prompt_logprobs", "in a stream")
        if self.spaces_between_special_tokens and not self.skip_special_tokens:
            raise unsupported("spaces_between_special_tokens")
        return self

    @property
    def asked_tokens(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    def _params(
        self, prompt_param: str, default_max_tokens: int | None, top_logprobs: int | None
    ) -> GenerationParams:
        max_tokens_param = "max_completion_tokens" if self.max_completion_tokens else "max_tokens"
        return GenerationParams(
            n=self.n,
            stream=self.stream,
            echo=self.echo,
            top_logprobs=top_logprobs,
            prompt_logprobs=self.prompt_logprobs,
            truncation=self.truncation,
            max_tokens=self.asked_tokens,
            default_max_tokens=default_max_tokens,
            min_tokens=max(self.min_tokens, self.min_new_tokens),
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=self.top_k,
            min_p=self.min_p,
            seed=self.seed,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            repetition_penalty=self.repetition_penalty,
            logit_bias=self.logit_bias,
            stop=self.stop,
            stop_token_ids=self.stop_token_ids,
            includes_stop=self.include_stop_str_in_output or self.no_stop_trim,
            ignore_eos=self.ignore_eos,
            skip_special_tokens=self.skip_special_tokens,
            cache_salt=self.cache_salt,
            priority=self.priority,
            prompt_param=prompt_param,
            max_tokens_param=max_tokens_param,
        )


class CompletionBody(Body):
    wants_function_call: ClassVar[bool] = False
    hides_reasoning: ClassVar[bool] = False

    prompt: list[str | list[int]]
    add_special_tokens: bool = True
    logprobs: int | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS)

    @field_validator("prompt", mode="plain", json_schema_input_type=_Prompts)
    @classmethod
    def _as_prompts(cls, given: object) -> list[str | list[int]]:
        is_several = isinstance(given, list) and given and isinstance(given[0], str | list)
        prompts = given if isinstance(given, list) and is_several else [given]
        if len(prompts) > MAX_CHOICES:
            raise ValueError(f"There should be at most {MAX_CHOICES} prompts")
        for prompt in prompts:
            if not isinstance(prompt, str | list):
                raise ValueError(
                    "Input should be a string, a list of token ids, or a list of either"
                )
            if prompt == []:
                raise ValueError("The prompt is empty")
        return [
            p if isinstance(p, str) else _TOKEN_IDS.validate_python(p, strict=True) for p in prompts
        ]

    @model_validator(mode="after")
    def _bound_choices(self) -> Self:
        if self.n * len(self.prompt) > MAX_CHOICES:
            raise ApiError(400, f"n times the prompts should be at most {MAX_CHOICES}.", "n")
        return self

    def to_request(self) -> GenerationRequest:
        texts = TextPrompts(self.prompt, self.add_special_tokens, self.output_constraint())
        params = self._params("prompt", DEFAULT_COMPLETION_TOKENS, self.logprobs)
        return GenerationRequest(self.model, texts, params, self._hints)


class ChatBody(Conversation, Body):
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)
    add_special_tokens: Literal[False] = False  # the template writes its own
    echo: Literal[False] = False
    separate_reasoning: bool = True

    @model_validator(mode="after")
    def _logprobs_are_on(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true.", "top_logprobs")
        return self

    @model_validator(mode="after")
    def _can_hide_reasoning(self) -> Self:
        if self.hides_reasoning and not self.separate_reasoning:
            raise unsupported("separate_reasoning", "while reasoning is left out of the reply")
        return self

    def to_request(self) -> GenerationRequest:
        params = self._params("messages", None, self.top_logprobs if self.logprobs else None)
        params = params._replace(separates_reasoning=self.separate_reasoning)
        return GenerationRequest(self.model, self.to_chat(), params, self._hints)


AnyBody = ChatBody | CompletionBody


def parse_body(
    schema: type[AnyBody], raw: bytes | bytearray, room_tokens: int, defaults: Mapping[str, Any]
) -> AnyBody:
    data = json_object(raw, room_tokens)
    if is_same(data.get("best_of"), data.get("n")):  # every candidate is returned
        data.pop("best_of", None)
    if data.get("prompt", "") is None:
        data["prompt"] = ""
    if schema is not ChatBody:
        refuse_unsupported(data, CHAT_ONLY_OPTIONS, "outside a chat")
    elif names_budget_processor(data):
        del data["custom_logit_processor"]
    refuse_unsupported(data, UNSUPPORTED_OPTIONS)
    return validated_with_defaults(schema, data, defaults)
