"""The launches that a call of the public API makes on a chip, recorded and not yet compiled."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any
from unittest import mock

from mqa_kernels import Device
from mqa_kernels.aiter import packed_batch
from mqa_kernels.attention import triton_backend as attention
from mqa_kernels.attention.settings import TileSettings
from mqa_kernels.indexer import triton_backend as indexer
from mqa_kernels.indexer import triton_top_k
from mqa_kernels.indexer.settings import LogitsSettings
from mqa_kernels.latent import triton_backend as latent
from mqa_kernels.latent import write_triton
from mqa_kernels.latent.settings import LatentTile
from mqa_kernels.launch import LaunchSettings
from mqa_kernels.planning import triton_backend as planning
from mqa_kernels.quantized import triton_backend as quantized
from mqa_kernels.softmax import merging
from mqa_kernels.staging import copies
from tests.compile.calls import Call, Planning
from tests.compile.chips import Chip
from tests.compile.latent_writes import WriterCall
from tests.compile.packed import PackedLengths


@dataclass(frozen=True)
class Launch:
    call: Call
    kernel: Any
    settings: LaunchSettings
    args: tuple[Any, ...]

    def __str__(self) -> str:
        return f"{self.name} ({self.call})"

    @property
    def config(self) -> Any:
        return self.args[-1]

    @property
    def reads_cache(self) -> bool:
        return isinstance(self.settings, TileSettings | LogitsSettings)

    @property
    def backend(self) -> str:
        """Whose code runs. A Gluon back end leaves some of its launches to Triton's."""
        return self.call.backend if self.kernel.is_gluon() else "triton"

    @property
    def form(self) -> str | None:
        """Which of attention's two bodies runs."""
        if not isinstance(self.settings, TileSettings):
            return None
        return "decode" if self.settings.gluon or self.settings.keys_on_m else "prefill"

    @property
    def name(self) -> str:
        """What decides how the launch fits: no two settings may go by one name."""
        settings, config = self.settings, self.config
        if isinstance(settings, TileSettings):
            shape = f"{'fp8' if self.args[-2].fp8 else '16-bit'} head {self.call.head_dim}"
            return f"{self.backend} {self.form} {shape}, {settings.queries} queries"
        if isinstance(settings, LogitsSettings):
            shape = f"{config.max_rows} rows in {config.max_rows // config.rows_per_product}"
            heads = "over 64" if config.heads > 64 else "up to 64"
            return f"{self.backend} logits {config.path}, {heads} heads, {shape}"
        if isinstance(config, triton_top_k.TopKConfig):
            return f"top_k {self.args[-2].fn.__module__.rpartition('.select_')[2]}"
        return f"{self.kernel.__name__.removesuffix('_kernel')}, {settings.num_warps} warps"

    @property
    def setting(self) -> Hashable:
        """Launches that agree in this differ only in options, of which one case takes the worst."""
        settings = self.settings
        if isinstance(settings, TileSettings | LogitsSettings):
            settings = replace(settings, overhead_tiles=0)
        order = self.call.order if isinstance(settings, TileSettings) else None
        if self.reads_cache:
            return self.name, order, settings
        form = self.call if isinstance(self.call, Planning | WriterCall | PackedLengths) else None
        if isinstance(self.config, merging.MergeConfig):
            form = self.config.step
        return self.kernel.fn.__module__, self.name, settings, form

    @property
    def operand(self) -> str:
        """What the matrix units should be given."""
        if isinstance(self.settings, TileSettings):
            return "bf16" if self.call.element == "bf16" else "f16"
        decoded = self.call.element == "foreign" or self.call.foreign_queries
        return "f16" if decoded else self.call.element

    def load_bytes(self, chip: Chip) -> int:
        """The widest loads that the cache's layout allows."""
        layout = self.args[-2]
        if layout.block_size == 1:  # Such a block takes 132 bytes, so is aligned to only 4.
            return 4
        if self.backend == "gluon" and isinstance(self.settings, TileSettings):
            lanes = self.config.layouts.arch.value.depth_lanes
            return min(16, layout.head_dim * layout.dtype.itemsize // lanes)
        # NVIDIA's compiler gives a thread as many FP8 values as make 16 bytes once converted.
        return 8 if self.call.converts_unshuffled_fp8 and not chip.device.is_amd else 16

    def bytes_per_key(self, chip: Chip) -> float:
        """Of the cache, that one program reads."""
        with mock.patch.object(Device, "of", return_value=chip.device):
            layout = self.call.cache().layout
        return layout.block_bytes / layout.block_size / getattr(layout, "kv_heads", 1)

    @property
    def tile_within_block(self) -> bool:
        return self.args[-2].block_size % self.config.tile == 0


class LatentLaunch(Launch):
    reads_cache = True
    form = None
    tile_within_block = False  # Each key is looked up alone.

    @property
    def name(self) -> str:
        kind = self.kernel.__name__.removesuffix("_kernel")
        return f"{self.backend} latent {kind}, {self.settings.queries} queries"

    @property
    def setting(self) -> Hashable:
        return self.call, self.settings

    @property
    def operand(self) -> str:
        is_half = self.call.format.startswith("float16") or self.call.fp8_queries
        return "f16" if is_half else "bf16"

    def load_bytes(self, chip: Chip) -> int:
        """As wide as a strip of 64 elements allows, if each thread takes its share."""
        settings, itemsize = self.settings, self.call.cache().layout.token.dtype.itemsize
        threads = settings.num_warps * chip.device.lanes
        share = settings.tile * 64 * (itemsize if self.backend == "triton" else 1) // threads
        # NVIDIA's compiler gives a thread as many FP8 values as make 16 bytes once converted.
        is_halved = self.backend == "triton" and itemsize == 1 and not chip.device.is_amd
        return min(8 if is_halved else 16, share)


def launches_of(chip: Chip, call: Call) -> list[Launch]:
    """None, if the chip is not offered the call's back end."""
    launches: list[Launch] = []

    def record(kernel: Any, _grid: int, _: Device, settings: LaunchSettings, *args: Any) -> None:
        kind = LatentLaunch if isinstance(settings, LatentTile) else Launch
        launches.append(kind(call, kernel, settings, args))

    with (
        mock.patch.object(Device, "of", return_value=chip.device),
        mock.patch.object(attention, "launch", record),
        mock.patch.object(indexer, "launch", record),
        mock.patch.object(planning, "launch", record),
        mock.patch.object(latent, "launch", record),
        mock.patch.object(merging, "launch", record),
        mock.patch.object(packed_batch, "launch", record),
        mock.patch.object(quantized, "launch", record),
        mock.patch.object(copies, "launch", record),
        mock.patch.object(triton_top_k, "launch", record),
        mock.patch.object(write_triton, "launch", record),
    ):
        if call.is_offered():
            call()
    return launches
