"""`train.compile`: fusing a network's kernels with torch.compile."""

import os
import shutil
from collections.abc import Callable

import torch
from torch import Tensor

from spotsweep.errors import MachineFault
from spotsweep.spec.config import MAX_TRIALS
from spotsweep.training.network import Network


def compiled(network: Network) -> Callable[[Tensor], Tensor]:
    """The network's forward pass, for one batch size. The network itself stays eager, for validation and export."""
    if not shutil.which(compiler := os.environ.get("CXX", "g++")):
        raise MachineFault(f"train.compile needs a C++ compiler, and this machine has no {compiler}. Install it.")
    config = torch._dynamo.config
    # Trials share compiled code where they can. One without dropout hooks must not lend its code to one with them,
    config.skip_nnmodule_hook_guards = False
    # and whether a trial is compiled at all must not depend on how many others were before it.
    config.recompile_limit = config.accumulated_recompile_limit = 2 * MAX_TRIALS
    return torch.compile(network, dynamic=False, options={"deterministic": True})
