"""One step of gradient descent."""

import os
import shutil
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from spotsweep.errors import MachineFault
from spotsweep.spec.config import MAX_TRIALS
from spotsweep.training import augment, lanes
from spotsweep.training.context import TrainingContext
from spotsweep.training.device import deterministic_kernels, half_precision
from spotsweep.training.epoch import EpochPlan
from spotsweep.training.images import to_float
from spotsweep.training.network import Network
from spotsweep.training.regularize import WeightRegularizer, summed_loss
from spotsweep.training.weight_update import WeightUpdate
from spotsweep.watchdog import heartbeat


class TrainStep:
    """Trains on the batches at a plan's cursor, and adds their loss to `loss`. It never waits for the device."""

    def __init__(self, network: Network, plan: EpochPlan, context: TrainingContext, log: Callable[[str], None]) -> None:
        train = network.recipe.train
        self._network = network
        self._plan = plan
        self._log = log
        self._criterion = context.loss(train.loss)
        self._compiled = _compile(network) if train.compile else network
        self._parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
        self._regularizer = WeightRegularizer(network.recipe.regularize, network.weights())
        self._half = half_precision(plan.device, network.suits_cpu_bfloat16) if train.precision == "mixed" else None
        self._forces_determinism = lanes.current_stream() is not None  # The CPU's kernels are deterministic anyway.
        self.update = WeightUpdate(network, plan.device, context.files, scales_loss=self._half == torch.float16)
        self.loss = torch.zeros((), device=plan.device)

    def step(self, batch_sizes: Iterable[int], count: int) -> None:
        """Descend the mean loss of the next batches, which between them hold `count` images."""
        self._clear_gradients()
        with self._regularizer.noise():
            for size in batch_sizes:
                inputs, params = self._plan.next_batch(size)
                self.loss += self._backward_deterministically(inputs, params, count)
                heartbeat()
        self.update.unscale_gradients()
        self._regularizer.add_penalties()
        if max_norm := self._network.recipe.optimizer.clip_norm:
            torch.nn.utils.clip_grad_norm_(self._parameters, max_norm)
        self.update.set_learning_rate(self._plan.lr_factor, params["lr_factor"][0])
        self.update.apply()

    def _clear_gradients(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None

    def _backward_deterministically(self, inputs: Tensor, params: dict[str, Tensor], count: int) -> Tensor:
        """Use deterministic kernels, unless the model needs an operation that has none.

        Torch's `warn_only` mode would not do: under it, attention keeps its nondeterministic kernel.
        """
        if self._forces_determinism:
            try:
                with deterministic_kernels():
                    return self._backward(inputs, params, count)
            except RuntimeError as error:
                kernel, complaint, _ = str(error).partition(" does not have a deterministic implementation")
                if not complaint:
                    raise
            self._log(f"will not repeat or resume bit for bit, because {kernel} has no deterministic kernel.")
            self._forces_determinism = False
            self._clear_gradients()
        return self._backward(inputs, params, count)

    def _backward(self, inputs: Tensor, params: dict[str, Tensor], count: int) -> Tensor:
        smoothing = self._network.recipe.regularize.label_smoothing
        loss = summed_loss(self._criterion, self._logits(inputs, params), params, smoothing)
        self.update.scaler.scale(loss / count).backward()
        return loss.detach()

    def _logits(self, inputs: Tensor, params: dict[str, Tensor]) -> Tensor:
        """Run the forward pass on `inputs`, which are uint8 images or a frozen backbone's features."""
        if inputs.dtype != torch.uint8:
            return self._network.classifier()(inputs)
        images = augment.apply(to_float(inputs), params)
        # An epoch's last batch, if it has another size, is not worth compiling for.
        network = self._compiled if len(images) == self._plan.batch_size else self._network
        with torch.autocast("cuda" if images.is_cuda else "cpu", self._half, enabled=bool(self._half)):
            return network(images)


def _compile(network: Network) -> Callable[[Tensor], Tensor]:
    """Compile the forward pass for one batch size. The network itself stays eager, for validation and export."""
    compiler = os.environ.get("CXX", "g++")
    if not shutil.which(compiler):
        raise MachineFault(f"train.compile needs a C++ compiler, and this machine has no {compiler}. Install it.")
    config = torch._dynamo.config
    # Trials share compiled code where they can. One without dropout hooks must not lend its code to one with them.
    config.skip_nnmodule_hook_guards = False
    # Whether a trial is compiled at all must not depend on how many others were before it.
    config.recompile_limit = config.accumulated_recompile_limit = 2 * MAX_TRIALS
    return torch.compile(network, dynamic=False, options={"deterministic": True})
