"""DeepSeek's indexer: a quantised key cache and MQA logits over it."""
