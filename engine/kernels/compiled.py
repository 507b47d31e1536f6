"""The modules built from csrc/, one for each width of vector, and the arguments they take."""

import importlib
import sysconfig
from typing import NamedTuple, NewType, Protocol, TypeAlias, cast

import torch
from torch import Tensor

from engine.batch import Batch
from wire.errors import StartupError

# As in csrc/kernels.h.
DTYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2, torch.float8_e4m3fn: 3}

Team = NewType("Team", object)
# kind, has_zeros, group_size, input_order
QuantizationFields: TypeAlias = tuple[int, bool, int, int]
# panels, bias, dtype, out_size, in_size, gated, quantization
MatrixFields: TypeAlias = tuple[int, int, int, int, int, bool, QuantizationFields]
# memory, dtype, pages, kv_heads, layers, page_size, head_dim, layer
PoolFields: TypeAlias = tuple[int, int, int, int, int, int, int, int]
# row_starts, context_tokens, page_tables, rows, table_pages
RowsFields: TypeAlias = tuple[int, int, int, int, int]
# table, dtype, positions
KeyBiasFields: TypeAlias = tuple[int, int, int]
# (group, key_dim, value_dim, conv_tokens), heads, conv, decay_rate, step_bias, norm, norm_eps
DeltaFields: TypeAlias = tuple[tuple[int, int, int, int], int, int, int, int, int, float]
# (heads, head_dim, state_dim, conv_tokens), groups, and then the rest of MambaWeights
MambaFields: TypeAlias = tuple[tuple[int, int, int, int], int, int, int, int, int, int, int, float]
# memory, pages, layers, layer
StatePoolFields: TypeAlias = tuple[int, int, int, int]
# memory, dtype, pages, page_stride_bytes, page_size, dim
LatentCacheFields: TypeAlias = tuple[int, int, int, int, int, int]
# cache, queries, tokens, heads, rows
LatentBatchFields: TypeAlias = tuple[LatentCacheFields, int, int, int, RowsFields]


class NativeMatrix(NamedTuple):
    out_size: int
    in_size: int
    fields: MatrixFields
    # What the addresses in `fields` point into.
    owners: tuple[Tensor | None, ...]


class Compiled(Protocol):
    """Arrays are passed by address, and 0 stands for none."""

    __name__: str

    def cpu_is_supported(self) -> bool: ...

    def packed_bytes(self, matrix: MatrixFields, /) -> int: ...

    def start_team(self, threads: int, /) -> Team: ...

    def pack(
        self, team: Team, matrix: MatrixFields, values: int, scales: int, zeros: int, /
    ) -> None: ...

    def embed(self, table: MatrixFields, token_ids: int, out: int, tokens: int, /) -> None: ...

    def linear(
        self,
        team: Team,
        matrix: MatrixFields,
        x: int,
        residual: int,
        out: int,
        tokens: int,
        activation: int,
        /,
    ) -> None: ...

    def rms_norm(
        self, team: Team, x: int, weight: int, out: int, tokens: int, size: int, eps: float, /
    ) -> None: ...

    def rotate_and_store(
        self,
        team: Team,
        pool: PoolFields,
        qkv: int,
        queries: int,
        cos: int,
        sin: int,
        slots: int,
        tokens: int,
        heads: int,
        norm: tuple[int, int, float],
        is_normed: bool,
        /,
    ) -> None: ...

    def attend(
        self,
        team: Team,
        pool: PoolFields,
        queries: int,
        out: int,
        rows: RowsFields,
        heads: int,
        window_tokens: int,
        sinks: int,
        softcap: float,
        chunked: bool,
        key_bias: KeyBiasFields,
        /,
    ) -> None: ...

    def matrix(self, matrix: MatrixFields, /) -> bytes:
        """Several of these, joined, are the `matrices` of a grouped product."""

    def grouped_linear(
        self,
        team: Team,
        matrices: bytes,
        x: int,
        chosen: int,
        shares: int,
        out: int,
        tokens: int,
        experts_per_token: int,
        activation: int,
        /,
    ) -> None: ...

    def mix_delta(
        self,
        team: Team,
        weights: DeltaFields,
        pool: StatePoolFields,
        projected: int,
        out: int,
        row_starts: int,
        state_pages: int,
        rows: int,
        /,
    ) -> None: ...

    def mix_mamba(
        self,
        team: Team,
        weights: MambaFields,
        pool: StatePoolFields,
        projected: int,
        out: int,
        row_starts: int,
        state_pages: int,
        rows: int,
        /,
    ) -> None: ...

    def multiply_heads(
        self, team: Team, stacked: MatrixFields, x: int, out: int, tokens: int, heads: int, /
    ) -> None: ...

    def store_latent(
        self, cache: LatentCacheFields, values: int, slots: int, tokens: int, /
    ) -> None: ...

    def select_keys(
        self, team: Team, batch: LatentBatchFields, weights: int, selected: int, count: int, /
    ) -> None: ...

    def attend_latent(
        self,
        team: Team,
        batch: LatentBatchFields,
        selected: int,
        count: int,
        value_dim: int,
        scale: float,
        out: int,
        /,
    ) -> None: ...

    def dense_layer(
        self,
        attention_norm: int,
        mlp_norm: int,
        qkv: MatrixFields,
        output: MatrixFields,
        gate_up: MatrixFields,
        down: MatrixFields,
        query_weight: int,
        key_weight: int,
        eps: float,
        activation: int,
        key_bias: KeyBiasFields,
        /,
    ) -> bytes:
        """Several of these, joined, are the `layers` of a stack."""

    def run_dense_stack(
        self,
        team: Team,
        layers: bytes,
        pool: PoolFields,
        x: int,
        cos: int,
        sin: int,
        slots: int,
        tokens: int,
        heads: int,
        rows: RowsFields,
        /,
    ) -> None: ...


def address(tensor: Tensor, elements: int, dtype: torch.dtype = torch.float32) -> int:
    if tensor.dtype is not dtype or tensor.numel() != elements or not tensor.is_contiguous():
        raise ValueError(
            f"expected {elements} contiguous elements of {dtype}, but got {tensor.dtype} "
            f"with shape {tuple(tensor.shape)} and strides {tensor.stride()}"
        )
    return tensor.data_ptr()


def rows_fields(batch: Batch) -> RowsFields:
    rows, table_pages = batch.page_tables.shape
    starts, contexts = batch.row_starts.data_ptr(), batch.context_tokens.data_ptr()
    return starts, contexts, batch.page_tables.data_ptr(), rows, table_pages


def runnable_modules() -> list[Compiled]:
    """Those that this CPU can run, the fastest first."""
    # setup.py builds them on this platform alone.
    if sysconfig.get_platform() != "linux-x86_64":
        return []
    try:
        built = [importlib.import_module(f"engine.kernels.{name}") for name in ("_avx512", "_avx2")]
    except ImportError as error:
        raise StartupError(
            f"the compiled CPU kernels did not load, so reinstall kvrelay with pip: {error}"
        ) from error
    return [module for module in cast(list[Compiled], built) if module.cpu_is_supported()]
