"""Runs the Gluon bodies of latent attention in Triton's interpreter, which has no Gluon of its own.

A layout never changes what a program computes, so layouts are dropped. Warpgroups take turns in a
random order, shared memory starts as NaN, and a copy lands as late as its barrier allows. So a
missing wait gives a wrong answer, and a wrong one a deadlock, which raises. What happens between
the threads of one warpgroup, and all that the compiler does, is not covered.
"""

import random
import threading
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import triton.language as tl
from triton.experimental.gluon import language as gl
from triton.experimental.gluon._runtime import GluonJITFunction
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import mbarrier
from triton.runtime.interpreter import TensorHandle

from mqa_kernels.device_code.architectures import architecture
from mqa_kernels.latent import gluon_layouts, triton_backend
from mqa_kernels.latent.device_code import hopper_loader, hopper_narrow, hopper_ring, hopper_wide


def _number(value):
    return (
        value.handle.data.item()
        if isinstance(value, tl.tensor)
        else int(getattr(value, "value", value))
    )


class Shared:
    """A view of shared memory."""

    def __init__(self, dtype, array):
        self.dtype, self.array = dtype, array

    @classmethod
    def allocate(cls, dtype, shape, layout, value=None):
        shape = [*map(_number, shape)]
        array = tl.full(shape, float("nan") if dtype.is_floating() else -7, dtype).handle.data
        shared = cls(dtype, array.copy())
        if value is not None:
            shared.store(value)
        return shared

    def index(self, line):
        return Shared(self.dtype, self.array[_number(line)])

    def slice(self, start, length, dim):
        return Shared(
            self.dtype, self.array[(slice(None),) * dim + (slice(start, start + length),)]
        )

    def permute(self, order):
        return Shared(self.dtype, self.array.transpose(order))

    def load(self, layout=None):
        kind = tl.block_type(self.dtype, list(self.array.shape))
        return tl.tensor(TensorHandle(self.array.copy(), self.dtype), kind)

    def store(self, value):
        assert value.handle.data.shape == self.array.shape
        self.array[...] = value.to(self.dtype).handle.data


class Program:
    """The warpgroups, barriers and copies of the program that is running."""

    def __init__(self):
        self._random = random.Random(0)
        self._barriers, self._copies, self._in_flight = {}, [], []
        self._turn, self._running, self._waiting, self._errors = threading.Condition(), None, {}, []

    def init(self, barrier, count):
        count = _number(count)
        self._barriers[barrier.array.ctypes.data] = SimpleNamespace(
            count=count, left=count, phase=0
        )

    def arrive(self, barrier):
        self._arrive(self._barriers[barrier.array.ctypes.data])
        self._pause(lambda: True)

    def wait(self, barrier, parity, pred=True):
        state, parity = self._barriers[barrier.array.ctypes.data], _number(parity)
        if _number(pred):
            self._pause(lambda: state.phase % 2 != parity)

    def copy(self, target, pointers, mask):
        target.array[...] = np.nan
        self._copies.append((target, tl.load(pointers, mask, other=0.0)))

    def arrive_after_copies(self, barrier):
        state = self._barriers[barrier.array.ctypes.data]
        state.left += 1
        self._in_flight.append((self._copies, state))
        self._copies = []

    def specialize(self, partitions, *_):
        def run(function, arguments):
            try:
                with self._turn:
                    self._await_turn()
                function(*arguments)
            except Exception as error:
                self._errors.append(error)
            with self._turn:
                self._pass_turn()

        threads = [threading.Thread(target=run, args=partition) for partition in partitions]
        self._waiting = dict.fromkeys(threads, lambda: True)
        with self._turn:
            self._pass_turn()
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        if self._errors:
            error, self._errors = self._errors[0], []
            raise error

    def _arrive(self, state):
        state.left -= 1
        if not state.left:
            state.left, state.phase = state.count, state.phase + 1

    def _pause(self, is_over):
        with self._turn:
            self._waiting[threading.current_thread()] = is_over
            self._pass_turn()
            self._await_turn()

    def _await_turn(self):
        self._turn.wait_for(lambda: self._running is threading.current_thread() or self._errors)
        assert not self._errors

    def _pass_turn(self):
        while not (ready := [x for x, is_over in self._waiting.items() if is_over()]):
            if not self._in_flight:
                break
            copies, state = self._in_flight.pop(0)
            for target, value in copies:
                target.store(value)
            self._arrive(state)
        if ready:
            self._running = self._random.choice(ready)
            del self._waiting[self._running]
        elif self._waiting:
            self._errors.append(RuntimeError("deadlock: every warpgroup waits"))
        self._turn.notify_all()


def _warpgroup_mma(a, b, addend, *, use_acc=True, is_async=False):
    a, b = (x.load() if isinstance(x, Shared) else x for x in (a, b))
    return tl.dot(a, b, addend if use_acc else None)


def _nothing(*_, **__):
    pass


def install(patch):
    program = Program()
    stand_in = replace(
        architecture("sm_90"), name="cpu", multiply=lambda *operands: tl.dot(*operands)
    )
    replacements = {
        gl: {
            **{
                name: lambda *args, name=name, **options: getattr(tl, name)(*args, **options)
                for name in ("load", "where", "exp2", "sum", "join", "max", "maximum", "store")
            },
            "arange": lambda start, stop, layout: tl.arange(start, stop),
            "full": lambda shape, value, dtype, layout: tl.full(shape, value, dtype),
            "convert_layout": lambda value, layout, assert_trivial=False: value,
            "static_range": lambda *bounds: range(*map(_number, bounds)),
            "static_assert": _nothing,
            "SliceLayout": _nothing,
            "allocate_shared_memory": Shared.allocate,
            "warp_specialize": program.specialize,
        },
        hopper: {
            "fence_async_shared": _nothing,
            "warpgroup_mma": _warpgroup_mma,
            "warpgroup_mma_wait": lambda count, deps: deps[0],
        },
        mbarrier: {"init": program.init, "arrive": program.arrive, "wait": program.wait},
        async_copy: {
            "mbarrier_arrive": program.arrive_after_copies,
            "commit_group": _nothing,
            "wait_group": _nothing,
        },
        hopper_ring: {"barrier": _nothing},
        hopper_narrow: {"barrier": _nothing},
        hopper_wide: {},
        hopper_loader: {"copy_async": program.copy, "_prefetch": _nothing},
        GluonJITFunction: {
            "__call__": lambda self, *args: self.fn(*args),
            "__hash__": object.__hash__,
        },
        triton_backend: {"in_gluon": lambda entry: entry},
        gluon_layouts: {
            "architecture": lambda name: stand_in,
            "constants": lambda *values: values,
        },
    }
    # A plain integer has no `%` with a constexpr.
    for module in (hopper_ring, hopper_loader, hopper_narrow, hopper_wide):
        replacements[module]["STAGES"] = module.STAGES.value
    for owner, names in replacements.items():
        for name, value in names.items():
            patch.setattr(owner, name, value)
    patch.setattr(tl.block_type, "layout", None, raising=False)
