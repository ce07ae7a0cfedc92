"""The calls that vLLM 0.36.0, SGLang 1.0.1 and ATOM ffdf3bb5 make, with a function for each.

Such a function returns a `Case` of fixed shapes, with new random contents every time.
"""

from tests.aiter.engines import atom, latent_writes, sglang, vllm
from tests.aiter.engines.case import CASES

__all__ = ["CASES", "atom", "latent_writes", "sglang", "vllm"]
