"""`zoo bench`: a server's speed under a load, simulated with no weights and no card."""
