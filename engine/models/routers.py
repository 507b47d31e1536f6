"""Chooses each token's experts, and their shares of its output. Every rank routes every token."""

from typing import Generic

import torch
from torch import Tensor

from engine.kernels.interface import Matrix
from engine.kernels.sigmoid import times_sigmoid
from engine.models.experts_config import ExpertsConfig, SigmoidRouting
from engine.models.parallel import Split
from engine.models.weights import WeightLoader

# So that a score has a logarithm.
_LEAST_SCORE = 1e-30


class SoftmaxRouter(Generic[Matrix]):
    def __init__(
        self,
        config: ExpertsConfig,
        hidden_size: int,
        load: WeightLoader[Matrix],
        name: str,
        bias: bool = False,
    ) -> None:
        self._config = config
        self._linear, self._route = load.kernels.linear, load.kernels.experts.route
        self._matrix = load.matrix({name: Split.whole(config.experts)}, hidden_size, bias)

    def route(self, x: Tensor) -> tuple[Tensor, Tensor]:
        logits = self._linear(x, self._matrix)
        return self._route(logits, self._config.experts_per_token, self._config.normalised)


class SigmoidRouter(Generic[Matrix]):
    """Chooses by sigmoid plus a bias, within the best groups, and shares by the sigmoid alone.

    Each choice and sum is made by the `route` kernel, since on a GPU torch's depend on the batch.
    """

    def __init__(
        self,
        config: ExpertsConfig,
        routing: SigmoidRouting,
        hidden_size: int,
        load: WeightLoader[Matrix],
        name: str,
    ) -> None:
        self._config, self._routing = config, routing
        self._linear, self._route = load.kernels.linear, load.kernels.experts.route
        self._matrix = load.matrix({name: Split.whole(config.experts)}, hidden_size, bias=False)
        bias_name = f"{name}.e_score_correction_bias"
        self._bias = load.checkpoint.take(bias_name, (config.experts,)).float()

    def route(self, x: Tensor) -> tuple[Tensor, Tensor]:
        logits, count = self._linear(x, self._matrix), self._config.experts_per_token
        scores = times_sigmoid(torch.ones_like(logits, dtype=torch.float32), logits)
        chosen = self._best(self._in_best_groups(scores + self._bias), count)
        shares = scores.gather(1, chosen)
        if self._config.normalised:
            # The softmax of the logarithms is each score over their sum.
            order, shares = self._route(shares.clamp_(min=_LEAST_SCORE).log_(), count, True)
            chosen = chosen.gather(1, order)
        return chosen, shares * self._routing.scale

    def _in_best_groups(self, scores: Tensor) -> Tensor:
        """A group is as good as its two best experts together."""
        groups, kept = self._routing.groups, self._routing.groups_per_token
        if kept == groups:
            return scores
        by_group = scores.view(len(scores) * groups, -1)
        first, second = by_group.gather(1, self._best(by_group, 2)).unbind(1)
        totals = (first + second).view(-1, groups)
        barred = torch.full_like(totals, -torch.inf).scatter_(1, self._best(totals, kept), 0.0)
        return (by_group + barred.view(-1, 1)).view_as(scores)

    def _best(self, scores: Tensor, count: int) -> Tensor:
        return self._route(scores, count, True)[0]
