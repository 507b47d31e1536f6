"""The Triton kernels of the gated delta net and of Mamba-2 against the plain ones."""

import pytest
import torch
from torch.testing import assert_close

from engine.batch import Batch, BatchRow
from engine.kernels.delta import DeltaHead, DeltaWeights, PlainDelta
from engine.kernels.mamba import MambaGroup, MambaWeights, PlainMamba
from engine.kernels.triton_ops.delta import TritonDelta
from engine.kernels.triton_ops.mamba import TritonMamba

PAGES, LAYERS, LAYER = 8, 3, 1
# Pages from here on hold NaN.
FILLED_PAGES = 3
TOLERANCES = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 2.5e-2}
ODD = DeltaHead(group=2, key_dim=5, value_dim=6, conv_tokens=4)
PUBLISHED = DeltaHead(group=2, key_dim=128, value_dim=128, conv_tokens=4)
ODD_MAMBA = MambaGroup(heads=3, head_dim=6, state_dim=5, conv_tokens=4)

each_mixer = pytest.mark.parametrize("head", [ODD, ODD_MAMBA], ids=["delta", "mamba"])


class Layer:
    """The same weights and pool for the Triton kernels on `device` and for the plain ones."""

    def __init__(self, device, dtype, heads, head, most_decay_rate=1.0):
        torch.manual_seed(0)
        self._device, self._dtype = device, dtype
        is_mamba = isinstance(head, MambaGroup)
        members = head.heads if is_mamba else head.group
        rates = torch.logspace(-3, 0, heads * members).view(heads, -1) * most_decay_rate
        conv = torch.randn(heads, head.conv_tokens, head.channels) / 2
        if is_mamba:
            weights, self._triton, self._plain = MambaWeights, TritonMamba(), PlainMamba()
            conv_bias = torch.randn(heads, head.channels)
            norm = torch.rand(heads, head.value_channels) + 0.5
            tensors = (conv, conv_bias, rates, *torch.randn(2, *rates.shape), norm)
            self._width = heads * head.projected_channels
        else:
            weights, self._triton, self._plain = DeltaWeights, TritonDelta(), PlainDelta()
            tensors = (conv, rates, torch.randn_like(rates), torch.rand(head.value_dim) + 0.5)
            self._width = heads * (head.channels + head.value_channels + 2 * head.group)
        self._plain_weights = weights(head, *tensors, 1e-5)
        self._weights = weights(head, *(tensor.to(device) for tensor in tensors), 1e-5)
        self._plain_pool = torch.randn(PAGES, heads, LAYERS, head.floats)
        self._plain_pool[FILLED_PAGES:] = torch.nan
        self.pool = self._plain_pool.to(device, copy=True)

    def projections(self, tokens):
        return torch.randn(tokens, self._width).to(self._device, self._dtype)

    def batch(self, rows):
        """Takes (tokens, source page, target page) for each row."""
        batch = Batch.of([BatchRow([0] * n, 0, [0], None, (), pages) for n, *pages in rows], 1024)
        return batch.moved(lambda tensor: tensor.to(self._device))

    def mix(self, projected, batch):
        return self._triton.mix(projected, self._weights, batch, self.pool, LAYER)

    def check(self, out, projected, batch):
        """Runs the same step on the plain kernels."""
        batch, before = batch.moved(torch.Tensor.cpu), self._plain_pool.clone()
        widened = projected.cpu().float()
        expected = self._plain.mix(widened, self._plain_weights, batch, self._plain_pool, LAYER)
        out, pool, tolerance = out.cpu(), self.pool.cpu(), TOLERANCES[self._dtype]
        targets = batch.state_pages[:, 1]
        real = (targets >= 0).repeat_interleave(batch.row_starts.diff())
        assert out.dtype == self._dtype and out.isfinite().all()
        assert_close(out[real].float(), expected[real], atol=tolerance, rtol=tolerance)
        assert_close(pool, self._plain_pool, atol=tolerance, rtol=tolerance, equal_nan=True)
        written = targets[targets >= 0]
        before[written, :, LAYER] = pool[written, :, LAYER]
        assert_close(pool, before, atol=0, rtol=0, equal_nan=True)
        self._plain_pool = before

    def step(self, rows, projected=None):
        batch = self.batch(rows)
        projected = self.projections(len(batch.token_ids)) if projected is None else projected
        self.check(self.mix(projected, batch), projected, batch)


@each_mixer
def test_a_mixed_batch(device, head):
    rows = [(1, 0, 3), (17, 0, 4), (1, -1, -1), (1, 1, 1), (2, -1, 5), (2, 2, 2), (1, -1, 6)]
    Layer(device, torch.float32, 1, head).step(rows)


@pytest.mark.parametrize(
    ("dtype", "head"),
    [
        (torch.bfloat16, PUBLISHED),
        (torch.float16, DeltaHead(group=1, key_dim=240, value_dim=40, conv_tokens=6)),
        (torch.float32, DeltaHead(group=3, key_dim=16, value_dim=2, conv_tokens=1)),
        (torch.bfloat16, MambaGroup(heads=2, head_dim=80, state_dim=128, conv_tokens=4)),
    ],
    ids=["published", "wide", "no history", "published mamba"],
)
def test_other_sizes(device, dtype, head):
    Layer(device, dtype, 1, head).step([(1, 0, 0), (2, 1, 3)])


@each_mixer
def test_each_head_has_its_own_weights_and_state(device, head):
    Layer(device, torch.float32, 2, head).step([(1, 0, 0), (2, 1, 3)])


def test_equal_keys_and_steep_decays(device):
    """They give the triangular system its largest entries, and the decays their widest range."""
    layer = Layer(device, torch.float32, 1, ODD, most_decay_rate=100.0)
    layer.step([(16, 0, 0)], layer.projections(1).repeat(16, 1))


@each_mixer
def test_a_graph_follows_the_pages_in_its_buffer(gpu, head):
    layer = Layer(gpu.device, torch.float32, 1, head)
    projected, batch = layer.projections(2), layer.batch([(1, -1, -1)] * 2)
    replay = gpu.capture(lambda: layer.mix(projected, batch))
    for pages in ([[0, 3], [-1, 4]], [[3, 3], [-1, -1]]):
        batch.state_pages.copy_(torch.tensor(pages))
        projected.copy_(layer.projections(2))
        layer.check(replay(), projected, batch)
