"""The emulator stops a kernel that a card would punish, or whose instructions it does not know."""

import pytest
import torch
import triton
import triton.language as tl

from tests.amd.assembled import assemble
from tests.amd.emulator.lowering import UnknownInstruction
from tests.amd.emulator.program import KernelFault, Program
from tests.conftest import EMULATED

pytestmark = pytest.mark.sample


@triton.jit
def _copy(source, target, read_from, write_to):
    index = tl.arange(0, 64)
    tl.store(target + write_to + index, tl.load(source + read_from + index))


@pytest.mark.parametrize("storage", [256, 2**29], ids=["buffer", "pointer"])
@pytest.mark.parametrize(("starts", "name"), [((3, 0), "source"), ((0, 3), "target")])
def test_an_access_past_a_view_names_the_tensor_and_the_line(storage, starts, name):
    """The two views are neighbours, so the stray access would land in the other."""
    source, target = torch.empty(storage)[:128].view(2, 64)
    line = _copy.fn.__code__.co_firstlineno + 3
    message = rf"test_checks.py:{line}: .* at offset 256 are outside the 256 bytes of .* '{name}'"
    with pytest.raises(KernelFault, match=message):
        _copy[(1,)](source, target, *starts)


@pytest.mark.parametrize("storage", [256, 2**29], ids=["buffer", "pointer"])
def test_an_access_before_a_view_is_caught(storage):
    source, target = torch.empty(storage)[64:192].view(2, 64)
    with pytest.raises(KernelFault, match="offset -12 "):
        _copy[(1,)](source, target, -3, 0)


def test_an_offset_that_wraps_at_32_bits_is_caught():
    @triton.jit
    def read_block(pool, out, block):
        tl.store(out, tl.load(pool + block * 8448))

    pool, out = torch.empty(2**31 + 8448, dtype=torch.uint8), torch.empty(1, dtype=torch.uint8)
    with pytest.raises(KernelFault, match="outside"):
        read_block[(1,)](pool, out, 254_201)


def test_a_false_promise_of_alignment_is_caught():
    @triton.jit
    def read(x, out, start):
        index = tl.multiple_of(tl.load(start), 4) + tl.arange(0, 1024)
        tl.store(out + tl.arange(0, 1024), tl.load(x + index))

    with pytest.raises(KernelFault, match="not aligned to 16 bytes"):
        read[(1,)](torch.empty(2**29), torch.empty(1024), torch.tensor([3]))


@triton.jit
def _transpose_tiles(x, out, count):
    offsets = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)
    for tile in range(count):
        tl.store(out + tile * 4096 + offsets, tl.load(x + tile * 4096 + offsets).T)


def test_each_barrier_of_a_kernel_is_missed(chip):
    """One keeps reads after the writes, and one keeps the next tile's writes after the reads."""
    x, out = torch.randn(2, 23, 64, 64)  # Enough tiles for every copy in an unrolled loop.
    binary = _transpose_tiles[(1,)](x, out, len(x), num_stages=1)
    assert torch.equal(out, x.mT)
    lines = binary.asm["llir"].splitlines()
    barriers = [n for n, line in enumerate(lines) if "call void @llvm.amdgcn.s.barrier" in line]
    assert len(barriers) >= 2
    for n in barriers:
        ir = "\n".join([*lines[:n], *lines[n + 1 :]])
        program = Program(ir, chip, binary.metadata.num_warps, binary.metadata.shared)
        with pytest.raises(KernelFault, match="with no barrier between"):
            program.run((1, 1, 1), {"x": x, "out": out, "count": len(x), "a": None, "b": None})


_SLOTS = """
    %own = getelementptr i32, ptr addrspace(3) @global_smem, i32 %thread
    %partner = xor i32 %thread, {distance}
    %other = getelementptr i32, ptr addrspace(3) @global_smem, i32 %partner
    %source = getelementptr i32, ptr addrspace(1) %x, i32 %thread
"""
WRITE = "store i32 %thread, ptr addrspace(3) %own, align 4"
OVERWRITE = "store i32 %thread, ptr addrspace(3) %other, align 4"
READ = "%read = load i32, ptr addrspace(3) %other, align 4"
BARRIER = "call void @llvm.amdgcn.s.barrier()"
WAVE_BARRIER = "call void @llvm.amdgcn.wave.barrier()"
KEEP = "store i32 %read, ptr addrspace(1) %source, align 4"


def exchange(chip, distance, *steps):
    """Threads `distance` apart each write one word of LDS, and read the other's."""
    x = torch.arange(2 * chip.device.lanes, dtype=torch.int32)
    body = _SLOTS.format(distance=distance) + "\n".join([*steps, KEEP])
    assemble(chip, body, waves=2, lds_bytes=x.nbytes, x=x)
    return x.tolist() == [thread ^ distance for thread in range(len(x))]


@pytest.mark.parametrize(
    "steps",
    [
        [WRITE, READ],
        [WRITE, WAVE_BARRIER, READ],
        [WRITE, BARRIER, READ, OVERWRITE.replace("%other", "%own").replace("%thread", "-1")],
        [WRITE, OVERWRITE, BARRIER, READ],
    ],
    ids=["read after write", "only a wave's barrier", "write after read", "write after write"],
)
def test_a_race_between_waves_is_caught(chip, steps):
    with pytest.raises(KernelFault, match="with no barrier between"):
        exchange(chip, chip.device.lanes, *steps)


def test_waves_need_a_barrier_and_lanes_only_a_waves_barrier(chip):
    assert exchange(chip, chip.device.lanes, WRITE, BARRIER, READ)
    assert exchange(chip, 1, WRITE, WAVE_BARRIER, READ)
    with pytest.raises(KernelFault, match="with no barrier between"):
        exchange(chip, 1, WRITE, READ)


def test_an_access_past_the_kernels_lds_is_caught(chip):
    with pytest.raises(KernelFault, match=r"outside the kernel's \d+ of LDS"):
        exchange(chip, 1024, WRITE, BARRIER, READ)


@pytest.mark.skipif(EMULATED == "gfx942", reason="Triton gives it no asynchronous copies")
def test_a_copy_must_be_waited_for_and_then_followed_by_a_barrier(chip):
    if chip.arch == "gfx950":
        copy = """
            %buffer = call ptr addrspace(8) @llvm.amdgcn.make.buffer.rsrc.p8.p1(
                ptr addrspace(1) %x, i16 0, i64 512, i32 0)
            %first = and i32 %thread, 64
            %base = getelementptr i32, ptr addrspace(3) @global_smem, i32 %first
            %offset = shl i32 %thread, 2
            call void @llvm.amdgcn.raw.ptr.buffer.load.async.lds(
                ptr addrspace(8) %buffer, ptr addrspace(3) %base, i32 4, i32 %offset,
                i32 0, i32 0, i32 0)
            call void @llvm.amdgcn.asyncmark()"""
        wait = "call void @llvm.amdgcn.wait.asyncmark(i16 {})".format
    else:
        copy = """call void @llvm.amdgcn.global.load.async.to.lds.b32(
            ptr addrspace(1) %source, ptr addrspace(3) %own, i32 0, i32 0)"""
        wait = "call void @llvm.amdgcn.s.wait.asynccnt(i16 {})".format
    assert exchange(chip, chip.device.lanes, copy, wait(0), BARRIER, READ)
    for steps in ([BARRIER], [wait(1), BARRIER], [BARRIER, wait(0)]):
        with pytest.raises(KernelFault, match="before the copy to it is waited for"):
            exchange(chip, chip.device.lanes, copy, *steps, READ)
    with pytest.raises(KernelFault, match="with no barrier between"):
        exchange(chip, chip.device.lanes, copy, wait(0), READ)


def test_lanes_that_part_before_a_shuffle_are_caught(chip):
    body = """
        %is_first = icmp eq i32 %thread, 0
        br i1 %is_first, label %alone, label %end
    alone:
        %value = call i32 @llvm.amdgcn.ds.bpermute(i32 0, i32 %thread)
        br label %end
    end:
    """
    with pytest.raises(KernelFault, match="only some lanes"):
        assemble(chip, body)


@pytest.mark.parametrize(
    "instruction",
    [
        "call void @llvm.amdgcn.s.sleep(i32 1)",
        'call void asm sideeffect "s_nop 0", ""()',
        "%y = call float @__ocml_tanh_f32(float 0.0)",
        "call void @llvm.memset.p1.i32(ptr addrspace(1) %x, i8 0, i32 4, i1 false)",
        "%y = atomicrmw max ptr addrspace(1) %x, i32 1 monotonic, align 4",
        "%y = cmpxchg ptr addrspace(1) %x, i32 0, i32 1 monotonic monotonic, align 4",
        "%y = load i32, ptr addrspace(5) null, align 4",
    ],
)
def test_an_unknown_instruction_is_refused(chip, instruction):
    with pytest.raises(UnknownInstruction):
        assemble(chip, instruction, x=torch.zeros(1))


@pytest.mark.parametrize(
    "instruction",
    [
        "%y = call i32 @llvm.amdgcn.update.dpp.i32(i32 0, i32 0, i32 304, i32 15, i32 15, i1 true)",
        "%y = call i32 @llvm.amdgcn.perm(i32 0, i32 0)",
        "call void @llvm.amdgcn.s.waitcnt(i32 0)",
    ],
)
def test_an_unknown_form_of_a_known_instruction_is_refused(chip, instruction):
    with pytest.raises(KernelFault, match="unknown form"):
        assemble(chip, instruction)
