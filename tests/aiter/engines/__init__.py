"""The calls that vLLM 0.36.0, SGLang 1.0.1 and ATOM ffdf3bb5 make, with a function for each.

Such a function returns a `Case` of fixed shapes, with new random contents every time.
"""

from tests.aiter.engines import atom, atom_mla, latent_writes, sglang, sglang_mla, vllm, vllm_mla
from tests.aiter.engines.case import CASES

__all__ = ["CASES", "atom", "atom_mla", "latent_writes", "sglang", "sglang_mla", "vllm", "vllm_mla"]
