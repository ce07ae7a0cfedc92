"""The writers' self-checks pass on every back end, and notice a fault."""

import pytest

from mqa_kernels import Device, LatentLayout
from mqa_kernels.conformance import families, latent
from mqa_kernels.conformance.compare import Mismatch
from mqa_kernels.conformance.latent.writes import LatentWriteVariant
from mqa_kernels.formats.latent_layout import TOKENS
from mqa_kernels.latent import write_torch
from tests.support import FN, FNUZ

FOR_GFX942 = latent.FAMILY.sweep(FNUZ, FN).other_writes
VARIANTS = list(dict.fromkeys([*latent.FAMILY.sweep(FN, FNUZ).other_writes, *FOR_GFX942]))


@pytest.mark.parametrize("variant", VARIANTS, ids=str)
def test_a_check_passes(target, variant):
    if target.interpreted and getattr(variant, "compress_ratio", 0) == 128:
        pytest.skip("slow in the interpreter, where the golden vectors cover this ratio")
    accuracy = families.check_for(variant, Device.of(target.device))(target.backend)
    assert accuracy.error <= accuracy.limit


@pytest.mark.parametrize("format", TOKENS)
def test_the_check_of_a_plain_write_takes_every_format(format):
    variant = LatentWriteVariant(layout=LatentLayout(format=format, block_size=3))
    assert families.check_for(variant, Device.of("cpu"))("torch").error == 0


@pytest.mark.parametrize("variant", FOR_GFX942[1:], ids=str)
def test_a_check_notices_a_rotation_the_wrong_way(monkeypatch, variant):
    right = write_torch._rotated
    monkeypatch.setattr(
        write_torch, "_rotated", lambda *args, inverse=False: right(*args, inverse=not inverse)
    )
    with pytest.raises(Mismatch):
        families.check_for(variant, Device.of("cpu"))("torch")
