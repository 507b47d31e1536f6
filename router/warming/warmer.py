"""Follows each chat from the end of an answer to its next turn, and has workers warm that.

A warming never passes the dispatcher, so it is in no queue, quota, load or usage. The worker
decides when it runs (engine/worker/warmings.py). This belongs to the router's event loop.
"""

import asyncio
import logging
import time
from bisect import bisect_right
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import count

from router.api.errors import ApiError
from router.api.limits import RequestLimits
from router.api.preprocess import Prompt
from router.dispatch.cluster import Cluster
from router.dispatch.stream import TokenStream
from router.output_parsing.parser import Segment
from router.routing.forecaster import SeenTurn
from router.routing.hints import CacheHints
from router.text.chat import Chat
from router.text.tokenizer import Tokenizer
from router.warming.credit import AnswerCredits, AnswerKind
from router.warming.next_prompt import next_prompt_start
from router.warming.outcomes import NextTurnHits, WarmingOutcomes
from router.workers.connection import WorkerConnection
from wire import relay_pb2 as pb
from wire.forecast import AGES_S, ReuseForecast
from wire.keys import PageKey, equal_pages, page_keys, root_key, split_keys
from wire.metrics import TIERS

logger = logging.getLogger(__name__)

# After this, a conversation is taken to have ended, and what was warmed for it is wasted.
LONGEST_WAIT_S = 600.0
# After an answer. A conversation is loaded if it has so good a chance to return before the next.
CHECKED_AGES_S = tuple(2.0**power for power in range(-1, 9))
_LEAST_DUE_CHANCE = 0.1
# Of the conversations that are awaited. Their tokens and keys then take about 80 MB.
MAX_AWAITED_TOKENS = 1 << 24
MAX_AWAITED_TURNS = 4096
# Each keeps a whole chat. With more than this, the router has no time to spare.
_MAX_RENDERINGS = 32


@dataclass(eq=False, slots=True)
class _AwaitedTurn:
    conversation_id: bytes  # empty if its prompt was too short to be followed
    seen: SeenTurn  # the one that was answered
    hints: CacheHints
    credits: AnswerCredits
    outcomes: WarmingOutcomes
    previous_tokens: int  # of the prompt that was answered
    # What it is expected to begin with. Until that is rendered, it is the answered prompt.
    submit: pb.Submit
    joined_keys: bytes
    answered_s: float = field(default_factory=time.monotonic)
    unrendered: tuple[Chat, Sequence[Segment]] | None = None  # with its answer
    last_key: PageKey = b""  # once a worker has been asked
    task: asyncio.Task[None] | None = None  # until it has arrived
    expiry: asyncio.TimerHandle | None = None


class NextTurnWarmer:
    def __init__(
        self, cluster: Cluster, tokenizer: Tokenizer, count_tokens: Callable[[str, int], None]
    ) -> None:
        """`count_tokens` takes an outcome and its tokens."""
        self._cluster = cluster
        self._tokenizer = tokenizer
        self._count_tokens = count_tokens
        self._forecaster = cluster.dispatcher.policy.forecaster
        self._credits: defaultdict[AnswerKind, AnswerCredits] = defaultdict(AnswerCredits)
        self._awaited: OrderedDict[_AwaitedTurn, int] = OrderedDict()  # with its tokens
        self._awaited_tokens = 0
        # By its conversation's id, and by its last key for a turn that is not known by that.
        self._index: dict[bytes, _AwaitedTurn] = {}
        self._renderer = ThreadPoolExecutor(1, "next-prompt")
        self._renderings = 0
        self._serials = count()
        cluster.on_cache_dropped = self.clear

    def arrived(self, prompt: Prompt) -> None:
        """Any further work for this turn would come too late."""
        if (turn := self._find(prompt)) and turn.task:
            turn.credits.awaiting.settle(used_share=1)
            turn.task.cancel()
            turn.task = turn.unrendered = None

    def begun(self, prompt: Prompt, report: pb.PromptReport, page_size: int) -> None:
        """The prompt has its first token, so its hits are known."""
        if turn := self._find(prompt):
            keys = split_keys(turn.joined_keys)
            same_tokens = page_size * equal_pages(keys, prompt.keys) if keys and prompt.keys else 0
            cached_tokens = sum(getattr(report, f"{tier}_cached_tokens") for tier in TIERS)
            hits = (min(same_tokens, t) for t in (report.device_cached_tokens, cached_tokens))
            self._end(turn, NextTurnHits(*hits))

    def answered(
        self, chat: Chat, prompt: Prompt, stream: TokenStream, segments: Sequence[Segment]
    ) -> None:
        """Call it once the stream has been released."""
        assert stream.seen_turn is not None
        is_first_turn = not any(message.role == "assistant" for message in chat.messages)
        kind = AnswerKind(stream.tenant.name, stream.finish_reason == "tool_calls", is_first_turn)
        if not (credits := self._credits[kind]).awaiting.take():
            return
        submit = pb.Submit(
            request_id=stream.id,
            prompt=prompt.submit.prompt,
            cache_salt=prompt.submit.cache_salt,
            log_id=prompt.submit.log_id,
            max_tokens=1,
        )
        submit.tenant, submit.tenant_weight = stream.tenant.share
        turn = _AwaitedTurn(
            prompt.comparison.conversation_id if prompt.comparison else b"",
            stream.seen_turn,
            stream.hints,
            credits,
            WarmingOutcomes(self._count_tokens),
            stream.prompt_tokens,
            submit,
            b"".join(prompt.keys),
        )
        self._awaited[turn] = stream.prompt_tokens + stream.output_tokens
        self._awaited_tokens += self._awaited[turn]
        if turn.conversation_id:
            self._index[turn.conversation_id] = turn
        loop = asyncio.get_running_loop()
        turn.expiry = loop.call_later(LONGEST_WAIT_S, self._end, turn, NextTurnHits())
        if self._renderings < _MAX_RENDERINGS and credits.computing.take():
            turn.unrendered = chat, segments
        turn.task = loop.create_task(self._warm(turn))
        while self._awaited_tokens > MAX_AWAITED_TOKENS or len(self._awaited) > MAX_AWAITED_TURNS:
            self._end(next(iter(self._awaited)), NextTurnHits())

    def clear(self) -> None:
        for turn in list(self._awaited):
            self._end(turn, NextTurnHits())

    async def _warm(self, turn: _AwaitedTurn) -> None:
        try:
            if await self._render(turn) and not await self._ask(turn, loads_only=False):
                turn.credits.computing.settle_needless()
            for age_s in CHECKED_AGES_S:
                if (wait_s := turn.answered_s + age_s - time.monotonic()) < -age_s:
                    continue  # its worker was busy until after the next check
                await asyncio.sleep(wait_s)
                if self._is_due(turn, age_s) and await self._ask(turn, loads_only=True):
                    return  # if it is evicted again, the device has no room for it
        except ApiError:  # the next turn will be refused too, or the router is stopping
            pass
        except Exception as error:  # its text may quote the prompt
            name, fields = type(error).__name__, {"request_id": turn.submit.log_id}
            logger.error("Warming the next turn raised %s", name, extra=fields)

    async def _render(self, turn: _AwaitedTurn) -> bool:
        unrendered, turn.unrendered = turn.unrendered, None
        if unrendered is None:
            return False
        arguments = *unrendered, turn.submit.cache_salt, self._cluster.limits()
        self._renderings += 1
        try:
            loop = asyncio.get_running_loop()
            token_ids, keys = await loop.run_in_executor(self._renderer, self._rendered, *arguments)
        finally:
            self._renderings -= 1
        # A new message, since one never frees what it has replaced.
        turn.submit.ClearField("prompt")
        submit = pb.Submit(prompt=token_ids)
        submit.MergeFrom(turn.submit)
        joined_keys = b"".join(keys)
        if keys and not joined_keys.startswith(turn.joined_keys):
            self._forecaster.expect(turn.seen, keys, time.monotonic())
        turn.submit, turn.joined_keys = submit, joined_keys
        return True

    def _rendered(
        self, chat: Chat, segments: Sequence[Segment], cache_salt: str, limits: RequestLimits
    ) -> tuple[list[int], list[PageKey]]:
        token_ids = next_prompt_start(chat, segments, self._tokenizer, limits.max_model_len)
        root = root_key(limits.chain_seed, cache_salt)
        return token_ids, page_keys(root, token_ids, limits.page_size)

    async def _ask(self, turn: _AwaitedTurn, *, loads_only: bool) -> bool:
        """Returns whether the worker that would get the turn lacked any of it."""
        keys = split_keys(turn.joined_keys)
        credit = turn.credits.loading if loads_only else turn.credits.computing
        conn = self._lacking_worker(turn, keys, loads_only)
        if conn is None or (loads_only and not credit.take()):
            return False
        turn.last_key = keys[-1]
        self._index[turn.last_key] = turn
        warm = pb.Warm(submit=turn.submit, loads_only=loads_only)
        warm.submit.request_id = warm_id = f"{turn.submit.request_id}-warm-{next(self._serials)}"
        forecast = aged(self._forecaster.forecast(turn.seen), time.monotonic() - turn.answered_s)
        warm.submit.forecast.CopyFrom(forecast.to_message())
        report = conn.warm(warm)
        report.add_done_callback(lambda done: turn.outcomes.add(done.result(), credit))
        try:
            await asyncio.shield(report)
        except asyncio.CancelledError:
            conn.abort(warm_id)  # it then reports how far it had got
            raise
        return True

    def _lacking_worker(
        self, turn: _AwaitedTurn, keys: list[PageKey], loads_only: bool
    ) -> WorkerConnection | None:
        if not keys or (route := self._cluster.preview(keys, turn.hints)) is None:
            return None
        conn = self._cluster.worker_registry.connections[route.prefill or route.decode]
        lacked_tokens = len(keys) * conn.info.page_size - route.local_tokens
        if not loads_only:
            gained_tokens = lacked_tokens * self._forecaster.return_chance(
                turn.seen, LONGEST_WAIT_S
            )
            pays = gained_tokens > route.displaced_tokens
        else:
            is_stored = conn.info.has_store and route.seen_tokens > route.local_tokens
            # Any work beyond the lacked tokens and the last is that of a copy from host memory.
            pays = is_stored or route.work_tokens > lacked_tokens + 1
        return conn if pays and conn.info.warms else None

    def _is_due(self, turn: _AwaitedTurn, age_s: float) -> bool:
        by_now, by_next_check = (
            self._forecaster.return_chance(turn.seen, within_s) for within_s in (age_s, 2 * age_s)
        )
        return by_next_check - by_now >= _LEAST_DUE_CHANCE * (1 - by_now)

    def _find(self, prompt: Prompt) -> _AwaitedTurn | None:
        if not self._index:
            return None
        turn = self._index.get(prompt.comparison.conversation_id) if prompt.comparison else None
        # The same prompt again is no next turn, but a retry or another user's.
        if turn and (prompt.change or len(prompt.submit.prompt) > turn.previous_tokens):
            return turn
        return next(filter(None, map(self._index.get, reversed(prompt.keys))), None)

    def _end(self, turn: _AwaitedTurn, hits: NextTurnHits) -> None:
        self._awaited_tokens -= self._awaited.pop(turn)
        for name in (turn.conversation_id, turn.last_key):
            if self._index.get(name) is turn:
                del self._index[name]
        for pending in (turn.task, turn.expiry):
            if pending:
                pending.cancel()
        turn.task = turn.expiry = None
        turn.outcomes.settle(hits)


def aged(forecast: ReuseForecast, age_s: float) -> ReuseForecast:
    """A worker counts ages from a warming's end, though the conversation left `age_s` before."""
    spans = (bisect_right(AGES_S, age_s + later_s) - 1 for later_s in AGES_S[:-1])
    own = [forecast.own[span] for span in spans if span < len(forecast.own)]
    return forecast._replace(own=own, retention_s=max(forecast.retention_s - age_s, 0))
