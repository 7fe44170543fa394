"""Every use of PyPTO's private names, and every difference between its releases."""

from zoo_core.ascend.graph.adapter.importing import import_pypto

import_pypto()
