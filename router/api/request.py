"""A request to generate, whichever API it came by. Each API converts its bodies to this."""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from router.api.hints import ClientHints
from router.json_schema.rules import OutputConstraint
from router.text.chat import Chat


class Truncation(NamedTuple):
    kept_tokens: int | None  # of each prompt. None: as many as fit beside the output
    side: Literal["left", "right"]  # that is cut


class GenerationParams(NamedTuple):
    """All but the prompts. The API has checked whatever needs neither tokeniser nor cluster."""

    # The client's names for these two fields, which errors quote.
    prompt_param: str
    max_tokens_param: str
    n: int = 1  # choices for each prompt
    stream: bool = False
    echo: bool = False  # only for `TextPrompts`
    top_logprobs: int | None = None  # None: no logprobs at all
    prompt_logprobs: int | None = None  # likewise, for the prompt's tokens. Not with `stream`
    truncation: Truncation | None = None
    max_tokens: int | None = None  # 0 only with `echo`
    default_max_tokens: int | None = None  # None: all that fits
    clamps_max_tokens: bool = False  # to what fits, where it would otherwise be refused
    min_tokens: int = 0
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    seed: int | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] = {}
    stop: Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    includes_stop: bool = False  # the text of the stop string or token that ends the output
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    separates_reasoning: bool = True  # if not, it stays in the text as the model wrote it
    cache_salt: str = ""
    priority: int = 0

    @property
    def computed_logprobs(self) -> int | None:
        """Workers give the prompt's tokens as many alternatives as the output's."""
        asked = (self.top_logprobs, self.prompt_logprobs)
        return max((count for count in asked if count is not None), default=None)

    @property
    def scores_echo(self) -> bool:
        return self.echo and self.top_logprobs is not None


class TextPrompts(NamedTuple):
    """Texts or token ids to continue as they are, without a chat template."""

    prompts: Sequence[str | list[int]]
    add_special_tokens: bool
    output_constraint: OutputConstraint | None


class GenerationRequest(NamedTuple):
    model: str | None
    input: Chat | TextPrompts
    params: GenerationParams
    hints: ClientHints = ClientHints()
