"""PyPTO in a child process, and the typed graph that comes back from it."""

from zoo_core.ascend.graph.importing import import_pypto

import_pypto()
