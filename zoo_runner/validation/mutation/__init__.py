"""`zoo mutate` tests the test: it plants faults in the traced graphs, and lists those unseen."""
