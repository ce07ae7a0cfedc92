"""The planning kernels. `rows` checks a batch, and `schedule` divides it into work items."""
