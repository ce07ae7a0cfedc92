"""The tests of `make test-amd`, which execute AMD code on the CPU."""
