"""Every use of PyPTO's private names, and every difference between its releases."""

from zoo_ascend.graph.adapter import release
from zoo_core.host.importing import import_pypto

import_pypto()
release.require_usable()
