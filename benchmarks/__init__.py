"""Times our kernels beside their peers on one GPU. See docs/performance.md."""
