"""Speed and memory as ratios to a peer or the floor. Run with `make bench`."""
