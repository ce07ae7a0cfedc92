"""DeepSeek and GLM models from transformers, with their attention and caches on the server."""
