"""Find races with no card: hold what each task reads and writes against PyPTO's own edges.

docs/races.md says which races this finds, and which it cannot.
"""
