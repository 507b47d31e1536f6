"""An open request's tokens: those to continue from, and those that its client has yet to take."""

import asyncio
from collections.abc import Awaitable, Sequence
from copy import deepcopy

from router.api.errors import ApiError
from router.dispatch.request import Attempt, Failure, RoutedRequest
from wire import relay_pb2 as pb
from wire.keys import PageKey, page_keys, root_key

# Once this many wait for the client, the request leaves its workers until they have been taken.
MOST_UNTAKEN_TOKENS = 1024
# Between a prompt's choices. Not 1, or a client that counts its seeds up would get repeats.
_SEED_STRIDE = 0x9E3779B97F4A7C15


class TokenStream(RoutedRequest):
    def __init__(
        self,
        name: str,
        submit: pb.Submit,
        choice: int,
        keys: Sequence[PageKey],
        chain_seed: bytes,
        page_size: int,
    ) -> None:
        """`submit` is that of its prompt's choice 0."""
        super().__init__(name, len(submit.prompt), submit.max_tokens)
        self.priority = submit.priority
        self.refusal_param: str | None = None
        self.report: pb.PromptReport | None = None  # from its first token on
        self.finish = pb.UNFINISHED  # after the tokens that it has
        self._choice = choice
        self.log_fields = {"request_id": submit.log_id}
        self._submit = submit
        self._keys = keys  # of the prompt
        self._chain_seed = chain_seed
        self._page_size = page_size
        self._output_ids: list[int] = []
        self._with_logprobs = submit.sampling.HasField("top_logprobs")
        self._untaken_ids: list[int] = []
        self._untaken_logprobs: list[pb.Token] = []
        self._error: Exception | None = None
        self._change: asyncio.Future[None] | None = None  # an Event costs several times as much
        self._loop = asyncio.get_running_loop()

    @property
    def is_full(self) -> bool:
        return len(self._untaken_ids) >= MOST_UNTAKEN_TOKENS

    @property
    def has_output(self) -> bool:
        return bool(self._untaken_ids or self.finish or self._error)

    def pages(self) -> tuple[Sequence[PageKey], Sequence[int]]:
        keys, page_size = self._keys, self._page_size
        rest = [*self._submit.prompt[len(keys) * page_size :], *self._output_ids]
        parent = keys[-1] if keys else root_key(self._chain_seed, self._submit.cache_salt)
        more_keys = page_keys(parent, rest, page_size)
        return [*keys, *more_keys], rest[len(more_keys) * page_size :]

    def submit_of(self, attempt: Attempt, prefill_address: str) -> pb.Submit:
        """A draw depends on the seed and the position alone, so the answer goes on as it would."""
        submit = pb.Submit()
        submit.CopyFrom(self._submit)
        submit.request_id = attempt.id
        submit.tenant, submit.tenant_weight = self.tenant.share
        submit.prompt.extend(self._output_ids)
        submit.output_tokens = len(self._output_ids)
        submit.sampling.seed = (submit.sampling.seed + self._choice * _SEED_STRIDE) % 2**64
        submit.scores_prompt &= not (self._choice or self._output_ids)
        submit.suspect = self.losses > 0
        submit.unhurried &= not submit.suspect  # only its tokens can end a quarantine
        submit.max_tokens -= len(self._output_ids)
        submit.prefill_address = prefill_address
        submit.forecast.CopyFrom(attempt.forecast.to_message())
        return submit

    def deliver(self, output: pb.Output) -> None:
        """Call `wake` after it. It copies, since a part of an update keeps all of it in memory."""
        if self.report is None:
            self.report = deepcopy(output.report)
        for token in output.tokens[:]:  # a list is the faster to iterate
            self._output_ids.append(token_id := token.id)
            self._untaken_ids.append(token_id)
            if self._with_logprobs:
                self._untaken_logprobs.append(deepcopy(token))
        self.finish = output.finish

    def give_up(self, failure: Failure) -> None:
        if failure == "no_worker":
            message = "No decode worker is left that can take this request."
            self.fail(ApiError(503, message, code="worker_lost"))
        else:
            message = f"{self.losses} workers were lost while they ran this request."
            # OpenAI's clients would otherwise send it again, to kill some more.
            headers = {"x-should-retry": "false"}
            self.fail(ApiError(500, message, code="request_kills_workers", headers=headers))

    def fail(self, error: Exception) -> None:
        self._error = self._error or error
        self.wake()

    def wake(self) -> None:
        if self._change and not self._change.done():
            self._change.set_result(None)

    def woken(self) -> Awaitable[None]:
        self._change = self._loop.create_future()
        return self._change

    async def begun(self) -> pb.PromptReport:
        while self.report is None:
            if self._error:
                raise self._error
            await self.woken()
        return self.report

    def take(self) -> tuple[list[int], list[pb.Token]]:
        """The waiting ids, and their logprobs if wanted. A failure comes after them."""
        if self._error and not (self._untaken_ids or self.finish):
            raise self._error
        untaken = self._untaken_ids, self._untaken_logprobs
        self._untaken_ids, self._untaken_logprobs = [], []
        return untaken
