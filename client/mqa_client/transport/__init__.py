"""How requests reach the server: as unary RPCs, or over a link, which is a stream or a lane."""
