"""The self-test and the benchmarks on an AMD card, beside AITER: `python -m benchmarks.amd`."""
