"""What the tests of the latent writers share."""

import torch

import mqa_kernels as mqa

FREQUENCIES = 10_000 ** (-torch.arange(32) / 32)


def noise(*shape):
    return torch.randint(256, shape, dtype=torch.uint8)


def tables(length, dtype=torch.float32, device="cpu"):
    """As two halves of one tensor, which is how vLLM and SGLang keep them."""
    angles = torch.arange(length)[:, None] * FREQUENCIES
    cos, sin = torch.cat([angles.cos(), angles.sin()], dim=1).to(device, dtype).chunk(2, dim=1)
    return {"cos": cos, "sin": sin}


def assert_stored(cache, slots, expected):
    """Each element is within half a step of its format, at its own size."""
    actual, expected = cache.gather(slots.to(cache.data.device)).cpu(), expected.cpu().double()
    token = cache.layout.token
    steps = torch.full((token.head_dim,), torch.finfo(torch.bfloat16).eps)
    steps[: token.codes] = 2**-3 if cache.layout.fp8 else torch.finfo(token.dtype).eps
    # FP8 has its subnormals below 2**-6 of a scale, and a scale is below 2**-6 of the peak.
    peaks = expected.abs().amax(dim=1, keepdim=True)
    least = 2**-6 if cache.layout.takes_descale else 2**-12 * peaks
    limits = expected.abs().clamp(min=least) * steps / 2 + 1e-6 * peaks
    assert ((actual - expected).abs() <= limits).all()


class WriterStep:
    """A call of each writer, with everything on the device. Equal for equal arguments."""

    def __init__(self, device="cpu", backend=None):
        torch.manual_seed(0)
        self.backend = backend
        self.window = mqa.LatentCache.zeros(mqa.LatentLayout(format="fp8_584"), 1, device)
        self.positions = torch.arange(5, device=device)
        self.rotation = mqa.Rotation(self.positions, FREQUENCIES.to(device))
        self.norm = mqa.RMSNorm(torch.rand(512).to(device))
        self.entries = mqa.IndexCache.zeros(mqa.IndexLayout(), 1, device)
        self.rings = torch.zeros(1, 2, 8, 256, device=device)
        self.state = mqa.CompressorState(self.rings[:, 0], self.rings[:, 1])
        self.x = torch.randn(5, 2, 512).to(device)

    def __call__(self):
        slots, common = mqa.DeviceSlots(self.positions), {"backend": self.backend}
        q = mqa.rotate(self.x, self.rotation, norm=mqa.RMSNorm(), **common)
        mqa.write_latent(
            self.window, q[:, 0], slots, norm=self.norm, rotation=self.rotation, **common
        )
        mqa.compress(
            self.entries, q[:, 0, :256], q[:, 1, :256], slots, ratio=4, state=self.state,
            state_slots=self.positions * 0, rotation=self.rotation, norm=mqa.RMSNorm(), **common,
        )  # fmt: skip
        return mqa.rotate(q, self.rotation, inverse=True, out=q, **common)

    def written(self):
        return [self.window.data, self.window.scales, self.entries.values, self.rings]
