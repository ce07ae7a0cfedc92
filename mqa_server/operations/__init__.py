"""Each operation checks a request in full, on the host, and returns a job and a reply to fill."""
