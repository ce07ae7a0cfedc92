"""Number formats and cache layouts. Each index map is defined here, once."""
