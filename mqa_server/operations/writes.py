"""The job that stores new tokens. Floats go to their family, and quantised ones in as they are."""

import numpy as np

from mqa_kernels import InvalidArgument
from mqa_kernels.checks import check_float
from mqa_kernels.conformance.placement import Placement
from mqa_kernels.quantized.parts import parts_for
from mqa_kernels.quantized.write import check_quantized, write_quantized
from mqa_server.caches.spec import Spec
from mqa_server.engine.job import Inputs, Job
from mqa_server.engine.staging import Bytes
from mqa_server.operations.call import Call, Resources, Step, required
from mqa_server.operations.family import Family

_SCALES = ("key_scales", "value_scales")
_TOKENS = ("keys", "values", *_SCALES)
_DESCALES = ("k_descale", "v_descale", "kv_descale")
_INFINITY_BITS = 0x7F800000
"""The bits of a float32 are less than these if it is finite and has no sign."""


def write_job(
    family: Family, call: Call, spec: Spec, placement: Placement, tokens: int, server: Resources
) -> Job:
    """It lacks only its slots."""
    keys, parts = call.meta("keys"), parts_for(spec.block_layout)
    if not parts or keys.itemsize > 1:
        if stray := call.tensors.keys() & _SCALES:
            raise InvalidArgument(
                f"{min(stray)} is set; it is for quantised keys and a cache that has such scales"
            )
        return family.prepare_write(call, spec, placement, tokens, server)

    given = {name: call.meta(name) for name in _TOKENS if name in call.tensors}
    check_quantized(spec.block_layout, given, tokens)
    assert family.quantized_write is not None
    variant = family.quantized_write(layout=spec.block_layout, placement=placement)
    backend, self_checks = server.backends.choose(variant, call.execution.backend)

    def run(inputs: Inputs) -> None:
        cache, _, slots = inputs.own
        write_quantized(
            cache, {name: inputs.tensors[name] for name in parts}, slots, backend=backend
        )

    def check_descales(call: Call) -> dict[str, Bytes]:
        """The write does not apply them, but it refuses those that no reader could."""
        for name in call.scalars.keys() & _DESCALES:
            check_float(name, descale := call.scalars[name])
            if descale != 1 and name not in spec.descale_names:
                raise InvalidArgument(f"{name} is {descale}; {spec} needs 1")
        return {}

    return Job(
        description=f"{backend} on {variant}",
        run=run,
        tensors={name: call.tensors[name].type for name in parts},
        layer_data=check_descales,
        unsigned_scales=("key_scales",) if spec.needs_unsigned_scales else (),
        self_checks=self_checks,
        part_backends=frozenset({backend}),
    )


def check_unsigned_scales(name: str, data: Bytes, step: Step) -> None:
    """NaN is allowed: it marks a key that had one. A skipped token's scale may be anything.

    They are not copied first. A client that changes them in mid-call spoils only its own keys.
    """
    bits = np.frombuffer(data, np.uint32)
    if not len(bits) or bits[bits.argmax()] < _INFINITY_BITS:  # Several times faster than `max`.
        return
    scales, is_stored = bits.view(np.float32), required("slots", step.slots) >= 0
    if (is_bad := ((scales < 0) | np.isinf(scales)) & is_stored).any():
        token = is_bad.argmax()
        raise InvalidArgument(
            f"{name}[{token}] is {scales[token]!s}; it must not be negative or infinite"
        )
