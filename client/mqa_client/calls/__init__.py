"""Every call, written once for both clients. See `mqa_client.calling`."""
