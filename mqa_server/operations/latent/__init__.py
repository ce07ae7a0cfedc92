"""The latent family: latent caches, and the calls that attend to them."""

from dataclasses import replace

from mqa_server.operations.latent import cache
from mqa_server.operations.latent.attend import LatentAttend
from mqa_server.operations.latent.select_attend import SelectAttend
from mqa_server.operations.latent.v4 import V4Attend

FAMILY = replace(cache.FAMILY, operations=(LatentAttend, SelectAttend, V4Attend))
