"""The kernels, compiled and inspected for each GPU. Nothing here needs one, or runs on one."""
