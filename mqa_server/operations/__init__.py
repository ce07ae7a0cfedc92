"""Each operation checks a call in full, on the host, and returns a job for the device."""
