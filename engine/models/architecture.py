"""The ways in which a family of models may differ from Llama."""

from dataclasses import dataclass

from engine.kernels.interface import Activation
from engine.models.delta_net import DeltaNetConfig
from engine.models.experts_config import ExpertsConfig
from engine.models.latent.config import LatentConfig
from engine.models.mamba import MambaConfig
from engine.models.mixer import RecurrentConfig


@dataclass(frozen=True)
class ArchitectureOptions:
    """A new option's default must be Llama's behaviour: see `ModelConfig.identity`."""

    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    # RMS norms over each query head and each key head.
    head_norm: bool = False
    # Multiplies the scores, beside head_dim ** -0.5. Needs `head_norm`, whose weights carry it.
    query_scale: float = 1.0
    # Scores are not multiplied by head_dim ** -0.5. Needs `head_norm` too.
    unscaled_scores: bool = False
    # An RMS norm without weights over each value head.
    value_norm: bool = False
    # Layers of full attention have no v_proj, and take k_proj's output for it.
    keys_as_values: bool = False
    # They compute no KV, and read that of the last layer of their component that does.
    kv_sharing_layers: tuple[int, ...] = ()
    # The part of a head that RoPE turns.
    rotary_share: float = 1.0
    sinks: bool = False
    # q_proj also yields a gate for each head's output.
    output_gate: bool = False
    # A query in one of `window_layers` sees this many keys, its own included.
    window_tokens: int | None = None
    window_layers: tuple[int, ...] = ()
    # Those layers' KV heads and head size, in a family where they may differ from the others'.
    window_heads: tuple[int, int] | None = None
    # In place of attention in every layer.
    latent: LatentConfig | None = None

    # In place of attention in `state_layers`, and of the MLP in `expert_layers`.
    delta_net: DeltaNetConfig | None = None
    mamba: MambaConfig | None = None
    state_layers: tuple[int, ...] = ()
    experts: ExpertsConfig | None = None
    expert_layers: tuple[int, ...] = ()
    # Their MLPs have twice the intermediate size.
    double_mlp_layers: tuple[int, ...] = ()
    # Each layer is one block: an MLP or experts in `mlp_layers`, and otherwise a mixer.
    single_blocks: bool = False
    mlp_layers: tuple[int, ...] = ()

    activation: Activation = "silu"
    embedding_scale: float = 1.0
    # Added to the stored weights of the norms.
    norm_offset: float = 0.0
    # Each half of a layer has a norm on its output too. Any experts are then beside the MLP.
    output_norms: bool = False
    # Of the further embedding that each such layer has for each token, if any.
    layer_input_size: int = 0
    # Each such layer's output is multiplied by a stored number.
    layer_scalars: bool = False
    # A logit x becomes logit_softcap * tanh(x / logit_softcap).
    logit_softcap: float | None = None

    # What the language model's tensors are called before "model." and "lm_head.".
    tensor_prefix: str = ""
    # Those of the other models in the checkpoint, such as an image encoder.
    skipped_prefixes: tuple[str, ...] = ()

    @property
    def recurrent(self) -> RecurrentConfig | None:
        """The mixer of `state_layers`."""
        return self.delta_net or self.mamba
