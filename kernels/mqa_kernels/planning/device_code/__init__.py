"""The planning kernels. `rows` checks a batch, `schedule` divides it, and `decode` does both."""
