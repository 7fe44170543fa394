"""One run of a model over a batch, with as little work for the host as possible.

A plugin's `forward` is ordinary Python, which builds tables and picks kernels' options from the
step. So each pass is first rehearsed on shapes alone, with one layer of each kind. That gives its
tables, which go to the device in one upload, and a key for all else that it would do. A decode
pass whose key comes a second time is recorded, and from then on it is replayed.
"""

from zoo_runner.execution.passes.batch import Batch, Pass
from zoo_runner.execution.passes.replay import Passes
from zoo_runner.execution.passes.share import Outputs

__all__ = ["Batch", "Outputs", "Pass", "Passes"]
