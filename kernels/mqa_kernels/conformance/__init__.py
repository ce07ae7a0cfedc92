"""Checks a back end against the reference, and times it, on the device at hand.

A compiler's bug is specific to what was compiled, so the unit that is checked is a variant. Each
family has a sub-package, which exports a `family.Family` and is listed in `families`. The other
modules are shared, and know a family only through that description.
"""
