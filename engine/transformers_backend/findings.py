"""What a run without weights shows of a model."""

from dataclasses import dataclass, field
from typing import Any

from engine.transformers_backend.attention import AttentionCall
from engine.transformers_backend.experts import ExpertsForm


@dataclass
class Findings:
    """Modules and slots go by name."""

    calls: list[AttentionCall] = field(default_factory=list)
    used_slots: set[str] = field(default_factory=set)
    tables: set[str] = field(default_factory=set)  # the slots that are used as embeddings
    linears: set[str] = field(default_factory=set)  # plain ones, whose weights nothing else uses
    # Each run of those that were called on one input, such as q_proj to v_proj.
    linear_runs: list[tuple[str, ...]] = field(default_factory=list)
    experts: dict[str, ExpertsForm] = field(default_factory=dict)
    experts_per_token: int = 0

    # By module that ran: the functions and the children (".gate_proj") that it called, in order.
    steps: dict[str, list[str]] = field(default_factory=dict)
    # By module: the width of its input, or 0 unless that is always one tensor of one width.
    input_sizes: dict[str, int] = field(default_factory=dict)
    # The width of each tensor of which it took a mean or the like, in order.
    averaged_sizes: list[int] = field(default_factory=list)
    # The modules that call a function for which there is an exact version.
    needing_exact_versions: set[str] = field(default_factory=set)
    inexact_functions: set[str] = field(default_factory=set)  # for which there is none

    # The outermost module that returns hidden states, and the class in which it returns them.
    body: str = ""
    body_output: Any = None
    hidden_size: int = 0
    vocab_size: int = 0
