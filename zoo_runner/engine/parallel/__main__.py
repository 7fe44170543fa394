"""A rank that the lead started on its own machine, in the folder of their shared store."""

import os
import sys
import threading

import torch.distributed as dist

from zoo_runner.engine.parallel.follower import LOST_A_PEER, follow


def _end_with_the_lead() -> None:
    os.read(0, 1)
    os._exit(LOST_A_PEER)


threading.Thread(target=_end_with_the_lead, daemon=True).start()
_rank = int(sys.argv[1])
os._exit(follow(dist.FileStore(os.path.abspath("store")), _rank, _rank, local=True))
