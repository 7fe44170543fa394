"""Generation: pages, scheduling and sampling, for the runner of any plugin."""
