"""`attach`, which creates a model's caches and reroutes its attention, and how that is undone."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, Self

from torch import nn
from transformers import PreTrainedModel

from mqa_client.client import Client
from mqa_client.errors import InvalidArgument
from mqa_client.results import AttentionKernel
from mqa_client.transformers import kv, v3, v4
from mqa_client.transformers.checks import check_decoder
from mqa_client.transformers.forward import ServedForward
from mqa_client.transformers.pool import Pool, Sizes

_ADAPTERS = {name: family.adapt for family in (kv, v3, v4) for name in family.MODEL_TYPES}


class Attachment:
    """A model whose caches are on a server, until `detach` or the end of a `with` block."""

    def __init__(self, pool: Pool, undo: ExitStack) -> None:
        self._pool, self._undo = pool, undo

    def detach(self) -> None:
        """Gives the model its own attention back, and deletes its caches from the server."""
        with self._pool.lock:
            self._undo.close()
            self._pool.delete()  # In case an earlier call could not reach the server.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.detach()


def attach(
    model: PreTrainedModel,
    client: Client,
    *,
    max_tokens: int = 16384,
    max_sequences: int = 32,
    format: str | None = None,
    kernel: AttentionKernel | None = None,
    chunk_tokens: int = 1024,
    speculative_tokens: int = 32,
    idle_seconds: float | None = None,
) -> Attachment:
    """Moves the attention and the caches of `model` to the server. Call the model as before.

    Args:
        max_tokens: the room in the caches, for all sequences together.
        max_sequences: how many full sliding windows, and states of DeepSeek V4, there is room for.
        format: a KV cache's dtype, or a latent cache's format. The default has 16 bits.
        kernel: the decode kernel of a KV cache. The default is the server's.
        chunk_tokens: a longer pass, such as a prompt's, runs in steps of this many tokens.
        speculative_tokens: how many tokens a sliding window, or V4's state, can always take back.
        idle_seconds: the server frees caches that are unused for so long, as after a crash here.
    """
    if not isinstance(client, Client):
        raise InvalidArgument(f"client is {client!r}; it must be a blocking Client")
    if (model_type := model.config.model_type) not in _ADAPTERS:
        raise NotImplementedError(
            f"model_type is {model_type!r}; it must be one of {', '.join(sorted(_ADAPTERS))}"
        )
    decoder = model.get_decoder()
    config = decoder.config
    if config._attn_implementation == kv.IMPLEMENTATION:
        raise InvalidArgument(
            "the model is attached already, or shares its config with one that is"
        )
    check_decoder(decoder)
    sizes = Sizes(max_tokens, max_sequences, chunk_tokens, speculative_tokens)
    chunk_tokens = min(chunk_tokens, client.info().limits.max_rows)

    with ExitStack() as undo:
        pool = Pool(client, sizes, model_type, idle_seconds)
        undo.callback(pool.delete)
        forwards = _ADAPTERS[model_type](decoder, pool, format, kernel)
        forwards[decoder] = ServedForward(decoder, pool, chunk_tokens)
        for module, forward in forwards.items():
            _override_forward(module, forward, undo)
        undo.callback(setattr, config, "_attn_implementation", config._attn_implementation)
        config._attn_implementation = kv.IMPLEMENTATION
        return Attachment(pool, undo.pop_all())


def _override_forward(module: nn.Module, forward: Callable[..., Any], undo: ExitStack) -> None:
    """The modules stay in place, so hooks, `state_dict` and `save_pretrained` are unaffected."""
    if "forward" in vars(module):  # Accelerate's `device_map` overrides it too.
        undo.callback(setattr, module, "forward", module.forward)
    else:
        undo.callback(delattr, module, "forward")
    module.forward = forward
