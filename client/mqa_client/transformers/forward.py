"""The forward pass of an attached model.

Only attention mixes tokens, so the model's own code can take each real token as a sequence of
length one. Padding is then never computed, no mask is built, and a long prompt splits anywhere.
"""

from collections import Counter
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import Cache, DynamicCache
from transformers.modeling_outputs import BaseModelOutputWithPast

from mqa_client.errors import InvalidArgument
from mqa_client.transformers.cache import ServedLayer
from mqa_client.transformers.checks import check_pass, check_positions
from mqa_client.transformers.pool import Pool
from mqa_client.wire.tensors import Array

_CACHE_FIELD = "cache" if hasattr(BaseModelOutputWithPast, "cache") else "past_key_values"
"""Newer versions of transformers have renamed it."""


class ServedForward:
    """Takes the place of a decoder's `forward`, with the same arguments and outputs."""

    def __init__(self, decoder: nn.Module, pool: Pool, chunk_tokens: int) -> None:
        self._decoder, self._config, self._forward = decoder, decoder.config, decoder.forward
        self._pool, self._chunk_tokens = pool, chunk_tokens

    def __call__(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        past_key_values: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        use_cache: bool | None = None,
        *,
        cache: Cache | None = None,
        return_dict: bool | None = None,
        output_hidden_states: bool | None = None,
        **options: Any,
    ) -> Any:
        inputs = input_ids if inputs_embeds is None else inputs_embeds
        if inputs is None or (input_ids is not None and inputs_embeds is not None):
            raise InvalidArgument("exactly one of input_ids and inputs_embeds must be given")
        check_pass(self._decoder, inputs, options)
        cache = past_key_values if cache is None else cache
        if cache is None and _setting(use_cache, self._config, "use_cache"):
            cache = DynamicCache()
        layer = ServedLayer(self._pool) if cache is None else ServedLayer.of(cache, self._pool)

        batch, past = len(inputs), layer.get_seq_length()
        mask = _on_host(attention_mask, (batch, past + inputs.shape[1]))
        is_real = mask[:, past:]
        with self._pool.lock, layer.extending(mask):
            positions = layer.lengths()[:, None] + is_real.cumsum(axis=1) - 1
            check_positions(position_ids, positions, is_real)
            packing = _Packing(is_real, inputs.device)
            chunks = self._run(
                "input_ids" if inputs_embeds is None else "inputs_embeds",
                packing.pack(inputs),
                torch.from_numpy(positions[is_real][:, None]).to(inputs.device),
                [layer.sequences[row] for row in is_real.nonzero()[0].tolist()],
                _setting(output_hidden_states, self._config, "output_hidden_states"),
            )

        output = type(chunks[0])(
            last_hidden_state=packing.unpack([chunk.last_hidden_state for chunk in chunks]),
            hidden_states=_hidden_states(chunks, packing),
            **{_CACHE_FIELD: cache},
        )
        return output.to_tuple() if return_dict is False else output

    def _run(
        self, name: str, tokens: Tensor, positions: Tensor, owners: list[int], hidden_states: Any
    ) -> list[Any]:
        """The model's output for each chunk. `owners` has the sequence of each token."""
        outputs = []
        for start in range(0, len(owners), self._chunk_tokens):
            chunk = slice(start, start + self._chunk_tokens)
            new_tokens = Counter(owners[chunk])
            with self._pool.step(new_tokens) as step:
                output = self._forward(
                    **{name: tokens[chunk]},
                    position_ids=positions[chunk],
                    use_cache=False,
                    return_dict=True,
                    output_hidden_states=hidden_states,
                    # transformers hands the options that it does not know down to attention.
                    served_step=step,
                    is_decode=len(new_tokens) == new_tokens.total(),
                )
            outputs.append(output)
        return outputs


class _Packing:
    """Between `[batch, columns, ...]` and `[real tokens, 1, ...]`."""

    def __init__(self, is_real: Array, device: torch.device) -> None:
        if not is_real.any():
            raise NotImplementedError("the inputs have no real token; a pass needs at least one")
        self._shape, self._size = is_real.shape, is_real.size
        self._index = None
        if not is_real.all():
            self._index = torch.from_numpy(np.flatnonzero(is_real)).to(device)

    def pack(self, padded: Tensor) -> Tensor:
        tokens = padded.reshape(self._size, 1, *padded.shape[2:])
        return tokens if self._index is None else tokens[self._index]

    def unpack(self, chunks: list[Tensor]) -> Tensor:
        """Padding gets zeros."""
        tokens = torch.cat(chunks) if len(chunks) > 1 else chunks[0]
        if self._index is not None:
            padded = tokens.new_zeros(self._size, *tokens.shape[1:])
            tokens = padded.index_copy_(0, self._index.to(tokens.device), tokens)
        return tokens.reshape(*self._shape, *tokens.shape[2:])


def _hidden_states(chunks: list[Any], packing: _Packing) -> tuple[Tensor | None, ...] | None:
    """A layer's entry is None if the caller listed the layers to return, and left it out."""
    if chunks[0].hidden_states is None:
        return None
    layers = zip(*(chunk.hidden_states for chunk in chunks), strict=True)
    return tuple(None if parts[0] is None else packing.unpack([*parts]) for parts in layers)


def _setting(given: Any, config: Any, name: str) -> Any:
    return getattr(config, name) if given is None else given


def _on_host(attention_mask: Tensor | None, shape: tuple[int, int]) -> Array:
    if attention_mask is None:
        return np.ones(shape, bool)
    if not isinstance(attention_mask, Tensor) or attention_mask.ndim != 2:
        raise NotImplementedError("attention_mask is a custom mask; it must be 2-D, for padding")
    if attention_mask.shape != shape:
        raise InvalidArgument(
            f"attention_mask has shape {list(attention_mask.shape)}; "
            f"it must be {list(shape)}, for the cached columns and the new ones"
        )
    return (attention_mask != 0).cpu().numpy()
