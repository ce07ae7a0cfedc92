"""The families that the server offers."""

from mqa_server.operations import attention, compressor, indexer, latent

FAMILIES = {
    family.spec.kind: family
    for family in (indexer.FAMILY, attention.FAMILY, latent.FAMILY, compressor.FAMILY)
}

KERNELS = {
    operation.key(): (family, operation)
    for family in FAMILIES.values()
    for operation in family.operations
}
"""By the name that a step's messages give them."""

TUNED = {name: (family, kind) for family, kind in KERNELS.values() for name in kind.tuned_as()}
"""By the name that tuning tables give them."""
