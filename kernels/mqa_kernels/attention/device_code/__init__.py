"""The attention kernels.

`unified` finds a program's work item, `split` does the work, `tiles` reads the cache, and `scores`
holds the arithmetic that the Gluon kernels share. `hopper_prefill` is a kernel of its own.
"""
