"""The gRPC service over `mqa_kernels`.

A call goes one way. `transport` decodes it into a plain `Call`. `operations` checks and plans it,
which gives a `Job`. `engine` queues the job and runs its kernels. `operations/pipeline.py` shows
the whole of that on one page.
"""

from mqa_server.config.settings import Config
from mqa_server.server import Server

__all__ = ["Config", "Server"]
