"""`rotate`, against its reference and against transformers."""

import pytest
import torch

from mqa_kernels import InvalidArgument, RMSNorm, Rotation, reference_rotate, rotate
from tests.latent.writes import FREQUENCIES, tables


def assert_close(actual, expected):
    torch.testing.assert_close(actual.double(), expected, rtol=2e-6, atol=2e-6)


def rotation_for(target, positions, form="frequencies", **options):
    device = target.device
    angles = tables(50, torch.bfloat16, device)
    angles = angles if form == "tables" else {"frequencies": FREQUENCIES.to(device)}
    return Rotation(torch.as_tensor(positions, device=device), **angles, **options)


@pytest.mark.parametrize(
    ("shape", "form", "is_neox", "options"),
    [
        ((5, 3, 512), "frequencies", False, {"norm": RMSNorm()}),
        ((5, 576), "tables", True, {"inverse": True}),
        ((5, 7, 128), "tables", False, {"hadamard": True}),
        ((5, 2, 64), "frequencies", True, {"norm": RMSNorm(eps=0.5)}),
        ((5, 200), "frequencies", False, {"inverse": True}),
    ],
)
def test_it_matches_the_reference_in_place_or_not(target, shape, form, is_neox, options):
    x = torch.randn(shape).to(target.device)
    rotation = rotation_for(target, [49, 0, 3, 17, 3], form, is_neox=is_neox)
    expected = reference_rotate(x, rotation, **options)
    assert_close(rotate(x, rotation, **options, backend=target.backend), expected)
    assert rotate(x, rotation, **options, out=x, backend=target.backend) is x
    assert_close(x, expected)


def test_the_reference_is_transformers():
    from transformers.models.deepseek_v4 import modeling_deepseek_v4 as v4

    x, positions, norm = torch.randn(3, 2, 512), torch.tensor([0, 9, 999_999]), RMSNorm()
    angles = (positions[:, None].float() * FREQUENCIES).repeat_interleave(2, dim=1)
    normed = v4.DeepseekV4UnweightedRMSNorm()(x)
    expected = v4.apply_rotary_pos_emb(normed, angles.cos(), angles.sin())
    assert_close(expected, reference_rotate(x, Rotation(positions, FREQUENCIES), norm=norm))


def test_large_angles_lose_no_accuracy(target):
    positions = torch.cat([torch.randint(2**20, (60,)), torch.tensor([2**24 + 1, 2**27])])
    x = torch.tensor([1.0, 0.0], device=target.device).repeat(len(positions), 32)
    cos_and_sin = rotate(x, rotation_for(target, positions), backend=target.backend).cpu()
    angles = (positions[:, None].float() * FREQUENCIES).double()
    expected = torch.stack([angles.cos(), angles.sin()], dim=2).flatten(1)
    assert (cos_and_sin - expected).abs().max() < 2e-7


def test_views_are_read_and_written_where_they_lie(target):
    device = target.device
    x = torch.randn(3, 4, 600).to(device, torch.float16).transpose(0, 1)[..., 8:520]
    ends = torch.tensor([[9, 5], [9, 1], [9, 0], [9, 50]], dtype=torch.int32, device=device)[:, 1]
    norm, pool = RMSNorm(torch.rand(512).to(device)), torch.zeros(4, 5, 528, device=device)
    out, rotation = pool[:, 1:4, :512], rotation_for(target, ends, "tables", offset=-1)
    rotate(x, rotation, norm=norm, out=out, backend=target.backend)
    plain = rotation_for(target, [4, 0, 0, 49], "tables")
    assert_close(out, reference_rotate(x, plain, norm=norm))
    assert pool.count_nonzero() == out.count_nonzero()


def test_bfloat16_is_rounded_once_to_the_nearest(target):
    x, rotation = torch.randn(4, 128).to(target.device).bfloat16(), rotation_for(target, range(4))
    options = {"norm": RMSNorm(), "backend": target.backend}
    unrounded = rotate(x, rotation, **options, out=x.float())
    assert torch.equal(rotate(x, rotation, **options), unrounded.bfloat16())


def test_a_kernel_stays_inside_the_tables(triton_target):
    x = torch.randn(4, 64).to(triton_target.device)
    hostile = rotation_for(triton_target, [50, 2**62, -(2**62), 2**32], "tables")
    clamped = rotation_for(triton_target, [49, 49, 0, 49], "tables")
    assert_close(rotate(x, hostile, backend="triton"), reference_rotate(x, clamped))


@pytest.mark.parametrize("shape", [(0, 4, 512), (2, 0, 512)])
def test_no_vectors_are_no_error(target, shape):
    x, rotation = torch.empty(shape, device=target.device), torch.arange(shape[0])
    assert rotate(x, rotation_for(target, rotation), backend=target.backend).shape == shape


TWO = torch.tensor([0, 4])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": torch.ones(2, 32)}, "head_dim is 32; it must be an integer from 64 to 576"),
        ({"x": [1.0] * 64}, "the type of x is list; it must be Tensor"),
        ({"x": torch.ones(2)}, r"x has shape \[2\]"),
        ({"x": torch.ones(3, 64)}, r"positions has shape \[2\]; it must be \[3\]"),
        ({"out": torch.ones(2, 128)}, r"out has shape \[2, 128\]; it must be \[2, 64\]"),
        ({"out": torch.ones(64).expand(2, 64)}, r"out has strides \(0, 1\)"),
        ({"out": torch.ones(64, 2).T}, r"out has strides \(1, 2\)"),
        ({"hadamard": True}, "head_dim with hadamard is 64; it must be one of 128"),
        ({"norm": RMSNorm(eps=-1.0)}, "eps is -1.0"),
        ({"norm": RMSNorm(eps=None)}, "eps is None"),
        ({"norm": torch.nn.RMSNorm(64).weight}, "type of norm is Parameter; it must be RMSNorm"),
        ({"rotation": None}, "the type of rotation is NoneType; it must be Rotation"),
        ({"rotation": Rotation(None, FREQUENCIES)}, "the type of positions is NoneType"),
        ({"rotation": Rotation(TWO)}, "it must have frequencies, or cos and sin"),
        ({"rotation": Rotation(TWO, FREQUENCIES, **tables(5))}, "rotation has .*'cos', 'sin'"),
        ({"rotation": Rotation(TWO, FREQUENCIES.half())}, "dtype of frequencies is torch.float16"),
        ({"rotation": Rotation(TWO, **tables(4))}, r"positions\[1\] is 4; it must be from 0 to 3"),
        ({"rotation": Rotation(TWO, **tables(0))}, "the length of cos is 0"),
    ],
)
def test_a_bad_call_is_refused(change, message):
    with pytest.raises(InvalidArgument, match=message):
        rotate(**{"x": torch.ones(2, 64), "rotation": Rotation(TWO, FREQUENCIES), **change})
