"""`make gpu-check`: builds jaxops for this machine's GPU and checks it, within a deadline."""
