"""Writing tokens that are already quantised, byte for byte, to a cache of any family."""
