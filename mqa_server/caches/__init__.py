"""The caches on the device, their kinds, and the limits on them."""
