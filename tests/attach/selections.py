"""Compares the server's selections with those of transformers' indexers.

transformers scores keys in float32 and the server in FP8, so they can choose other keys, and one
other key moves an output far more than rounding does. So `Judge` rounds the local indexer's queries
and keys to FP8 too. transformers has no hook for that, hence the torch function modes.
"""

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

TIE = 2e-3
"""Scores this close, as a share of the row's largest, may come in either order: an H100 adds FP8
products with about 13 bits, which can move each of the two by 1e-3."""


def indexers(model: nn.Module) -> dict[int, nn.Module]:
    return {
        at: module
        for at, layer in enumerate(model.model.layers)
        for name, module in layer.named_modules()
        if name.endswith(".indexer")
    }


def as_fp8(vectors: Tensor) -> Tensor:
    """Rounds as an index cache does, with a power of two as each vector's scale."""
    scales = (vectors.abs().amax(-1, keepdim=True).clamp(min=1e-4) / 448).log2().ceil().exp2()
    return (vectors / scales).to(torch.float8_e4m3fn).float() * scales


class Pin(TorchFunctionMode):
    """Makes an indexer select `chosen`, a mask `[tokens, keys]`."""

    def __init__(self, chosen: Tensor) -> None:
        super().__init__()
        self.chosen = chosen

    def around(self, forward: Callable[..., Tensor]) -> Callable[..., Tensor]:
        def under_mode(*args: Any, **kwargs: Any) -> Tensor:
            with self:
                return forward(*args, **kwargs)

        return under_mode

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.topk:
            args = args[0].masked_fill(self.chosen, torch.inf), *args[1:]
        return func(*args, **kwargs or {})


class Judge(Pin):
    """Makes an indexer score in FP8. It takes a served row only if that is a top k of its own."""

    def __init__(self, served: Tensor, verdicts: Counter[str]) -> None:
        super().__init__(chosen=torch.empty(0))
        self.served, self.verdicts, self.has_scored = served, verdicts, False

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.matmul and not self.has_scored:  # The second one weighs the heads.
            args, self.has_scored = (as_fp8(args[0]), as_fp8(args[1].mT).mT), True
        elif func is Tensor.topk:
            self.chosen = self._choose(args[0][0], k=args[1])
        return super().__torch_function__(func, _, args, kwargs)

    def _choose(self, scores: Tensor, k: int) -> Tensor:
        visible = scores > torch.finfo(scores.dtype).min / 2
        local = _mask(scores.topk(k).indices, scores) & visible
        served = _mask(self.served, scores)
        best_left = scores.masked_fill(served | ~visible, -torch.inf).amax(-1)
        worst_taken = scores.masked_fill(~served, torch.inf).amin(-1)
        tie = TIE * (scores.abs().where(visible, 0)).amax(-1)
        is_valid = (served.sum(-1) == local.sum(-1)) & (worst_taken >= best_left - tie)
        is_same = (served == local).all(-1)
        for verdict, rows in {
            "same": is_same,
            "tie": is_valid & ~is_same,
            "wrong": ~is_valid,
        }.items():
            self.verdicts[verdict] += int(rows.sum())
        return served.where(is_valid[:, None], local)


def _mask(indices: Tensor, scores: Tensor) -> Tensor:
    return (indices[..., None] == torch.arange(scores.shape[-1])).any(dim=-2)
