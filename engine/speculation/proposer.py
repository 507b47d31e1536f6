"""Where drafts come from. A wrong draft costs time, and cannot change an answer."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol


class Draft(NamedTuple):
    """Guesses at a request's next tokens."""

    token_ids: Sequence[int] = ()
    # For each, the probability that the sampler draws it, once it has drawn those before it.
    probabilities: Sequence[float] = ()

    def after_forced(self, forced_ids: Sequence[int]) -> "Draft":
        """Starts with tokens that are certain, and keeps the guesses that follow from them."""
        count = len(forced_ids)
        if list(self.token_ids[:count]) != list(forced_ids):
            return Draft(forced_ids, [1.0] * count)
        return Draft(self.token_ids, [*[1.0] * count, *self.probabilities[count:]])


class DraftContext(Protocol):
    """A request. It is the same object at every step, and its tokens only ever grow."""

    @property
    def token_ids(self) -> Sequence[int]: ...


class Proposer(Protocol):
    def propose(self, contexts: Sequence[DraftContext], most_tokens: int) -> list[Draft]:
        """A draft for each, which may be empty. It is not asked at every step.

        Only rank 0 has a proposer. Whatever it keeps for a request must end with that context.
        """
