"""Stands in for radix select's PTX in Triton's interpreter, where all threads run in step."""

from dataclasses import replace

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import TensorHandle

from mqa_kernels import Device
from mqa_kernels.indexer import settings
from mqa_kernels.indexer.device_code import ptx


class EmulatedPtx:
    def __init__(self):
        self.bytes = np.random.default_rng(0).integers(256, size=2**17, dtype="u1")
        self.used = 0
        self.words = self.bytes.view("i4")

    def reserve(self, size):
        """Later programs get what earlier ones left."""
        address, self.used = self.used, (self.used + int(size)) % 2**16
        return address

    def load(self, address):
        return self.words[address // 4]

    def load_four(self, address):
        return tuple(self.load(address + 4 * i) for i in range(4))

    def store(self, address, word, wanted):
        self.words[address[wanted] // 4] = word[wanted]

    def store_byte(self, address, word):
        assert word.dtype == "i4", "ptxas may convert a float, where its low byte was meant"
        self.bytes[address] = word

    def clear_four(self, address):
        self.words[address[:, None] // 4 + np.arange(4)] = 0

    def increment(self, address):
        np.add.at(self.words, address // 4, 1)

    def store_set_bits(self, stop, bits, first):
        for i in reversed(range(32)):
            is_set = bits >> i & 1 == 1
            stop = stop - 4 * is_set
            self.store(stop, first + i, is_set)

    def bits_of_sum(self, a, b):
        with np.errstate(invalid="ignore"):
            total = a + b
        return np.where(np.isnan(total), 0x7FFFFFFF, total.view("i4"))

    def reaches(self, score, bound):
        return (score >= bound).astype("f4")

    def count_bits(self, word):
        return np.unpackbits(word.view("u1")).reshape(-1, 32).sum(1)

    def ballot(self, flag):
        return np.packbits(flag, bitorder="little").view("i4").repeat(32)

    def warp_sum(self, word):
        return word.reshape(-1, 32).sum(1).repeat(32)

    def warp_cumsum(self, word):
        return word.reshape(-1, 32).cumsum(1).ravel()


def select_by_radix(monkeypatch):
    """Gives the interpreter the H100's top-k."""
    emulated, hopper = EmulatedPtx(), replace(Device.of("cpu"), arch="sm_90")
    on_hopper = settings.top_k_settings(hopper)
    monkeypatch.setattr(settings, "top_k_settings", lambda _: on_hopper)
    for name in vars(EmulatedPtx):
        if not name.startswith("_"):
            monkeypatch.setattr(ptx, name, _on_tensors(getattr(emulated, name)))


def _on_tensors(function):
    def call(*operands):
        result = function(*np.broadcast_arrays(*map(_array, operands)))
        if isinstance(result, tuple):
            return tuple(map(_tensor, result))
        return None if result is None else _tensor(result)

    return call


def _array(operand):
    if isinstance(operand, tl.tensor):
        return operand.handle.data
    return np.float32(operand) if isinstance(operand, float) else tl.constexpr(operand).value


def _tensor(words):
    words = np.atleast_1d(words)
    element, words = (tl.float32, words) if words.dtype == "f4" else (tl.int32, words.astype("i4"))
    kind = element if words.size == 1 else tl.block_type(element, list(words.shape))
    return tl.tensor(TensorHandle(words, element), kind)
