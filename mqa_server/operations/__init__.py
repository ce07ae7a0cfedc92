"""Each operation checks a request in full, on the host, and returns what the device must do."""
