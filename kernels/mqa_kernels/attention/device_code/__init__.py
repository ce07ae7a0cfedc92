"""The attention kernels in Triton.

`unified` and `paged_decode` differ only in how a program finds its work item. `split` does the
work, `tiles` reads the cache, `softmax` keeps the running sums, and `merge` joins the splits.
"""
