"""Checks a router's submits and makes them into requests. It belongs to the step thread."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import TypeGuard

from engine.sampling.grammar_trial import STACK_BYTES, try_out
from engine.sampling.grammars import UNENFORCEABLE, Grammar, Grammars
from engine.scheduler.base import RequestRejected
from engine.worker.request_state import RequestState
from engine.worker.router_streams import RouterStream
from wire import relay_pb2 as pb
from wire.grammars import COSTLY

_COMPILING_THREADS = 4
_COSTLY_THREADS = 1
_KEPT_GRAMMARS = 16

_Key = tuple[str, str]  # a salt and a grammar's text
_Outcome = Grammar | str  # or why it is refused: a kept exception would keep the matcher too


@dataclass
class _Compilation:
    key: _Key
    outcome: Future[_Outcome]
    is_abandoned: threading.Event
    submits: dict[str, pb.Submit] = field(default_factory=dict)  # that wait for it


@dataclass
class _WaitingSubmit:
    router: RouterStream
    awaits: _Compilation | Future[_Outcome]  # the shared compilation, and then its own fork


class InputProcessor:
    """A submit with a grammar waits here, holding nothing, while another thread compiles that."""

    def __init__(
        self,
        info: pb.WorkerInfo,
        grammars: Grammars,
        post: Callable[..., None],
        accept: Callable[[RequestState], None],
    ) -> None:
        """`accept` may raise RequestRejected."""
        self._info = info
        self._grammars = grammars
        self._post = post
        self._accept = accept
        self._threads = ThreadPoolExecutor(_COMPILING_THREADS, "grammar")
        self._costly_threads = ThreadPoolExecutor(_COSTLY_THREADS, "costly-grammar")
        self._compiling: dict[_Key, _Compilation] = {}
        # Least recently used first. The salt is in the key, or a fast compilation would show that
        # another tenant uses the same schema.
        self._compiled: dict[_Key, _Outcome] = {}
        self._waiting: dict[str, _WaitingSubmit] = {}

    def __len__(self) -> int:
        return len(self._waiting)

    def add(self, submit: pb.Submit, router: RouterStream) -> None:
        if submit.request_id in self._waiting:
            return
        if cause := self._fault_of(submit):
            _reject(submit, router, cause)
        elif not (lark := submit.steering.grammar):
            self._make_req_state(submit, router, None)
        elif _is_reusable(compiled := self._compiled.pop(key := (submit.cache_salt, lark), None)):
            self._compiled[key] = compiled
            self._fork(submit, router, compiled)
        else:
            compilation = self._compiling.get(key) or self._begin(key)
            compilation.submits[submit.request_id] = submit
            self._waiting[submit.request_id] = _WaitingSubmit(router, compilation)

    def abort(self, request_id: str) -> None:
        if not (waiting := self._waiting.pop(request_id, None)):
            return
        if isinstance(awaited := waiting.awaits, Future):
            awaited.cancel()
            return
        del awaited.submits[request_id]
        if not awaited.submits:
            del self._compiling[awaited.key]
            awaited.is_abandoned.set()
            awaited.outcome.cancel()

    def abort_all(self, of_router: RouterStream | None = None) -> None:
        for request_id, waiting in list(self._waiting.items()):
            if of_router in (None, waiting.router):
                self.abort(request_id)

    def _begin(self, key: _Key) -> _Compilation:
        lark, is_abandoned = key[1], threading.Event()
        is_costly = lark.endswith(COSTLY)

        def compile_() -> _Outcome:
            cause = try_out(lark, is_abandoned) if is_costly else None
            if cause:
                return f"{UNENFORCEABLE}: {cause}"
            return self._grammars.compile(lark)

        outcome = _run(self._costly_threads if is_costly else self._threads, compile_)
        compilation = self._compiling[key] = _Compilation(key, outcome, is_abandoned)
        outcome.add_done_callback(partial(self._post, self._compiled_one, key))
        return compilation

    def _compiled_one(self, key: _Key, outcome: Future[_Outcome]) -> None:
        compilation = self._compiling.get(key)
        if not compilation or compilation.outcome is not outcome:
            return
        del self._compiling[key]
        compiled = self._compiled[key] = outcome.result()
        if len(self._compiled) > _KEPT_GRAMMARS:
            del self._compiled[next(iter(self._compiled))]
        for request_id, submit in compilation.submits.items():
            self._fork(submit, self._waiting.pop(request_id).router, compiled)

    def _fork(self, submit: pb.Submit, router: RouterStream, compiled: _Outcome) -> None:
        if isinstance(compiled, str):
            _reject(submit, router, compiled)
            return
        output_ids = submit.prompt[len(submit.prompt) - submit.output_tokens :]
        own = _run(self._threads, partial(compiled.fork, submit.stop_token_ids, output_ids))
        self._waiting[submit.request_id] = _WaitingSubmit(router, own)
        own.add_done_callback(partial(self._post, self._forked, submit))

    def _forked(self, submit: pb.Submit, own: Future[_Outcome]) -> None:
        waiting = self._waiting.get(submit.request_id)
        if waiting and waiting.awaits is own:
            del self._waiting[submit.request_id]
            if isinstance(grammar := own.result(), str):
                _reject(submit, waiting.router, grammar)
            else:
                self._make_req_state(submit, waiting.router, grammar)

    def _make_req_state(
        self, submit: pb.Submit, router: RouterStream, grammar: Grammar | None
    ) -> None:
        try:
            self._accept(RequestState(submit, router, self._info, grammar))
        except RequestRejected as rejection:
            _reject(submit, router, str(rejection))

    def _fault_of(self, submit: pb.Submit) -> str | None:
        """The router checks all this for its clients. Kernels rely on it, so it is not assumed."""
        others = [*submit.stop_token_ids, *submit.steering.logit_bias]
        if not submit.prompt or max([max(submit.prompt), *others]) >= self._info.vocab_size:
            return f"The prompt must be token ids below {self._info.vocab_size}."
        if len(submit.prompt) + submit.max_tokens > self._info.max_model_len:
            return f"The prompt and max_tokens exceed {self._info.max_model_len} tokens."
        return None


def _run(threads: ThreadPoolExecutor, work: Callable[[], _Outcome]) -> Future[_Outcome]:
    def outcome() -> _Outcome:
        try:
            return work()
        except RequestRejected as rejection:
            return str(rejection)

    usual_bytes = threading.stack_size(STACK_BYTES)  # the pool may start a thread
    try:
        return threads.submit(outcome)
    finally:
        threading.stack_size(usual_bytes)


def _is_reusable(compiled: _Outcome | None) -> TypeGuard[_Outcome]:
    return isinstance(compiled, str) or (compiled is not None and not compiled.is_spoilt)


def _reject(submit: pb.Submit, router: RouterStream, cause: str) -> None:
    router.outputs.append(pb.Output(request_id=submit.request_id, finish=pb.REFUSED, error=cause))
