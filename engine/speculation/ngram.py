"""Drafts from a request's own tokens: what followed the longest earlier match of its last ones."""

from bisect import bisect_right
from collections.abc import Sequence
from weakref import WeakKeyDictionary

from engine.speculation.proposer import Draft, DraftContext

_MOST_SEARCHED_TOKENS = 16  # a match grows past this only by being followed
# A draft ends where the probability of reaching its end falls below this.
_LEAST_PROBABILITY = 0.1
# Matches are classed by their length. Each class has its least length, and how often its next
# token is taken to be right until the request shows otherwise.
_PRIORS = {1: 0.1, 2: 0.15, 3: 0.35, 4: 0.6, 6: 0.7, 10: 0.8, 16: 0.9, 32: 0.95}
_CLASS_STARTS = tuple(_PRIORS)
_PRIOR_WEIGHT_TOKENS = 10
_DECAY = 0.99  # of a class's counts, at each of its tokens


class NgramProposer:
    def __init__(self) -> None:
        self._matchers: WeakKeyDictionary[DraftContext, SuffixMatcher] = WeakKeyDictionary()

    def propose(self, contexts: Sequence[DraftContext], most_tokens: int) -> list[Draft]:
        drafts = []
        for context in contexts:
            if (matcher := self._matchers.get(context)) is None:
                matcher = self._matchers[context] = SuffixMatcher()
            drafts.append(matcher.draft(context.token_ids, most_tokens))
        return drafts


class SuffixMatcher:
    """One request's match, and how reliable its matches have been.

    Each new token shows whether the match foretold it, so learning needs no draft to be tried.
    """

    def __init__(self) -> None:
        self._text = ""  # a character for each token, up to the last search
        self._seen_tokens = 0
        self._next = 0  # the position after the match, whose token is the guess
        self._length = 0  # 0 for no match
        self._hits = [0.0] * len(_PRIORS)
        self._tries = [0.0] * len(_PRIORS)
        self._rates = list(_PRIORS.values())

    def draft(self, token_ids: Sequence[int], most_tokens: int) -> Draft:
        if len(token_ids) > self._seen_tokens:
            self._advance(token_ids)
        probabilities, reached = [], 1.0
        for length in range(self._length, self._length + most_tokens) if self._length else ():
            rate = self._rates[_class_of(length)]
            if (reached := reached * rate) < _LEAST_PROBABILITY:
                break
            probabilities.append(rate)
        # A match may be so recent that the draft goes on to repeat itself.
        period = len(token_ids) - self._next
        guesses = [token_ids[self._next + at % period] for at in range(len(probabilities))]
        return Draft(guesses, probabilities)

    def _advance(self, token_ids: Sequence[int]) -> None:
        for position in range(self._seen_tokens, len(token_ids)):
            if not self._length:
                break
            is_hit = token_ids[position] == token_ids[self._next]
            self._count(_class_of(self._length), is_hit)
            self._next, self._length = self._next + 1, self._length + 1 if is_hit else 0
        self._seen_tokens = len(token_ids)
        # A longest match that goes on is still the longest.
        if not self._length:
            self._text += "".join(map(chr, token_ids[len(self._text) :]))
            self._next, self._length = longest_match(self._text)

    def _count(self, match_class: int, is_hit: bool) -> None:
        hits = self._hits[match_class] = _DECAY * self._hits[match_class] + is_hit
        tries = self._tries[match_class] = _DECAY * self._tries[match_class] + 1
        prior_hits = _PRIOR_WEIGHT_TOKENS * _PRIORS[_CLASS_STARTS[match_class]]
        self._rates[match_class] = (hits + prior_hits) / (tries + _PRIOR_WEIGHT_TOKENS)


def longest_match(text: str) -> tuple[int, int]:
    """The end and the length of the latest of the longest earlier copies of the text's end.

    Each search goes on from where the last one ended, so together they read the text once. That
    takes far less than a step's attention over the same tokens, and needs no index.
    """
    end, length = len(text) - 1, 0
    while length < _MOST_SEARCHED_TOKENS and (at := text.rfind(text[~length:], 0, end)) >= 0:
        length += 1
        end = at + length
    return end, length


def _class_of(match_tokens: int) -> int:
    return bisect_right(_CLASS_STARTS, match_tokens) - 1
