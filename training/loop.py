"""The training loop, shared by both stages and every recipe.

The batch and the random numbers of a step depend only on the seed and the step index, and its learning rate also on the
stored log. A resumed run therefore continues exactly.
"""

from collections.abc import Iterator

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from checkpoint import Plan, move_to_device
from core.devices import autocast, choose_precision, get_rank, get_world_size, prefetch
from core.model import Batch, Model, Sampler
from training.monitor import Monitor

CUDA_LOADER_THREADS = 6

# Each use of random numbers has its own stream, seeded with [seed, stream, epoch or step].
SHUFFLE_STREAM = 0
PARTNER_STREAM = 1
TORCH_STREAM = 2
SAMPLER_STREAM = 3


def train_model(sampler: Sampler, device: torch.device, monitor: Monitor) -> None:
    """Train the model of `monitor.checkpoint` on `device`, from the step that it has reached to the end of its plan."""
    model = monitor.checkpoint.model
    plan = monitor.plan
    dtype = choose_precision(device, training=True)
    objective = wrap_objective(model, device).train()
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, plan.lr, weight_decay=model.recipe.weight_decay, fused=True)
    scaler = torch.amp.GradScaler(device.type, enabled=dtype == torch.float16)
    max_gradient_norm = model.recipe.max_gradient_norm[model.stage - 1]

    with monitor.track_run(optimizer, scaler, len(sampler.samples)) as start_step:
        batches = monitor.time_batches(load_batches(sampler, plan, start_step, device))
        for step, batch in enumerate(batches, start_step):
            seed_step(plan, step, device)
            optimizer.param_groups[0]["lr"] = plan.lr * model.get_lr_factor(step, plan.steps, monitor.epoch_losses)
            with autocast(device, dtype):
                loss = objective({name: tensor.to(device, non_blocking=True) for name, tensor in batch.items()})
            scaler.scale(loss).backward()
            if max_gradient_norm:
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(parameters, max_gradient_norm)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            monitor.finish_step(step + 1, loss.detach())


class Objective(nn.Module):
    """Exposes `Model.loss` as `forward`, the only method that DistributedDataParallel intercepts."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model

    def forward(self, batch: Batch) -> Tensor:
        return self.model.loss(batch)


def wrap_objective(model: Model, device: torch.device) -> nn.Module:
    """Move `model` to `device` and return a module that computes its loss, wrapped in DDP under torchrun."""
    torch.backends.cudnn.benchmark = True
    move_to_device(model, device)
    if not dist.is_initialized():
        return Objective(model)
    if device.type == "cuda":
        nn.SyncBatchNorm.convert_sync_batchnorm(model)
    return nn.parallel.DistributedDataParallel(Objective(model))


def seed_step(plan: Plan, step: int, device: torch.device) -> None:
    """Seed torch for `step` on this rank. `torch.manual_seed` would also record a traceback for each unused backend."""
    seed = int(np.random.default_rng([plan.seed, TORCH_STREAM, step, get_rank()]).integers(2**31))
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)


def sample_indices(epoch_indices: np.ndarray, plan: Plan, start_step: int) -> Iterator[tuple[int, np.ndarray]]:
    """Yield each step from `start_step` on, with this rank's sample indices: (B, 2), or (B, 1) if `plan.unmixed`.

    The first column visits each of `epoch_indices` once per epoch. The second is a random partner.
    """
    epoch_size = len(epoch_indices)
    shuffled_epoch = -1
    permutation = np.empty(0, int)
    for step in range(start_step, plan.steps):
        epochs, offsets = np.divmod(np.arange(step * plan.batch_size, (step + 1) * plan.batch_size), epoch_size)
        anchors = np.empty_like(offsets)
        for epoch in np.unique(epochs).tolist():
            if epoch != shuffled_epoch:
                permutation = np.random.default_rng([plan.seed, SHUFFLE_STREAM, epoch]).permutation(epoch_size)
                shuffled_epoch = epoch
            anchors[epochs == epoch] = permutation[offsets[epochs == epoch]]
        shifts = np.random.default_rng([plan.seed, PARTNER_STREAM, step]).integers(1, epoch_size, len(anchors))
        partners = (anchors + shifts) % epoch_size
        positions = np.stack([anchors] if plan.unmixed else [anchors, partners], 1)
        yield step, epoch_indices[np.split(positions, get_world_size())[get_rank()]]


def load_batches(sampler: Sampler, plan: Plan, start_step: int, device: torch.device) -> Iterator[Batch]:
    """Yield this rank's batch for each step from `start_step` on. Threads load ahead, into pinned memory for CUDA."""
    is_cuda = device.type == "cuda"

    def load_batch(step_and_indices: tuple[int, np.ndarray]) -> Batch:
        step, indices = step_and_indices
        batch = sampler(indices, np.random.default_rng([plan.seed, SAMPLER_STREAM, step, get_rank()]))
        batch["progress"] = torch.tensor(step / plan.steps)
        return {name: tensor.pin_memory() for name, tensor in batch.items()} if is_cuda else batch

    thread_count = CUDA_LOADER_THREADS if is_cuda else 1
    return prefetch(load_batch, sample_indices(sampler.epoch_indices, plan, start_step), thread_count)
