"""The gRPC service over `mqa_kernels`.

A call arrives by `service`, `streams` or `lanes`. Its thread checks and plans it on the host
(`operations`), waits for its turn on the device (`worker`), and runs it there (`dispatch`): through
pinned memory (`staging`), and if it is small as a captured graph (`replay`). No back end runs a
call before it has passed a check on this device (`trust`).
"""

from mqa_server.config import Config
from mqa_server.server import Server

__all__ = ["Config", "Server"]
