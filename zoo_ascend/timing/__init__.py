"""Time a kernel with no card: PyPTO's own task graph, at the 910B's rates.

docs/performance.md gives the method, each constant's source, and the comparison with silicon.
Change a constant only for a source or a figure from silicon, never to suit a kernel.
"""
