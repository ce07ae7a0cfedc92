"""What all plans share: rows, slots, work items and their buffers on the device."""
