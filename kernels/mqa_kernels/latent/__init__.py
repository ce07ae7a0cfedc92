"""Latent attention (MLA): all heads share one key for each token, which is also the value."""
