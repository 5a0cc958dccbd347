"""Everything that happens between training steps: timing, logging, validation, checkpointing and signal handling."""

import json
import math
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from threading import Event
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from tqdm import tqdm

from checkpoint import Checkpoint, save_checkpoint
from core.devices import get_rank, get_world_size, log_message
from core.files import InputError, write_atomically
from core.model import Batch, Samples
from training.validation import compute_matching_accuracy

CUDA_SYNC_INTERVAL = 20  # steps between reads of the loss, each of which waits for the GPU
VALIDATIONS_PER_RUN = 10
MIN_VALIDATION_INTERVAL = 50  # steps
MAX_SKIPPED_STEPS = 40  # consecutive steps with a non-finite fp16 loss, after which a run has diverged


def get_run_file_path(output_path: Path, suffix: str) -> Path:
    """Return the path of a file that accompanies the checkpoint `output_path`, such as ckpt1.log.jsonl."""
    return output_path.with_name(output_path.name.removesuffix(".pt") + suffix)


def list_stop_signals() -> list[signal.Signals]:
    """Return SIGINT, SIGTERM and SIGHUP. Windows has no SIGHUP, and under nohup it must stay ignored."""
    stop_signals = [signal.SIGINT, signal.SIGTERM]
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        stop_signals.append(signal.SIGHUP)
    return stop_signals


class Monitor:
    """Times, logs, validates and saves a run. On a stop signal it saves the run and then raises InputError.

    `checkpoint` is written to `output_path` after each validation, and at least every `save_interval` seconds.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        output_path: Path,
        validation_samples: Samples | None = None,
        save_interval: float = math.inf,
        tensorboard_writer: Any = None,
    ) -> None:
        assert checkpoint.progress
        self.checkpoint = checkpoint
        self.progress = checkpoint.progress
        self.plan = self.progress.plan
        self.log = self.progress.log
        self.start_step = self.progress.step
        self.output_path = output_path
        self.log_path = get_run_file_path(output_path, ".log.jsonl")
        self.validation_samples = validation_samples
        self.save_interval = save_interval
        self.tensorboard_writer = tensorboard_writer
        syncs_per_validation = math.ceil(self.plan.steps / VALIDATIONS_PER_RUN / CUDA_SYNC_INTERVAL)
        self.validation_interval = max(MIN_VALIDATION_INTERVAL, syncs_per_validation * CUDA_SYNC_INTERVAL)
        self.pending_losses: list[Tensor] = []  # one for each step since the last sync
        self.skipped_step_count = 0  # consecutive
        self.epoch_losses: list[float] = []  # the mean of each completed epoch, equal on all ranks
        self.epoch_loss_sum = 0.0
        self.epoch_step_count = 0
        self.last_loss_step = 0
        self.data_wait_seconds = 0.0
        self.stop_requested = Event()

    @contextmanager
    def track_run(
        self, optimizer: torch.optim.Optimizer, scaler: torch.amp.GradScaler, epoch_size: int
    ) -> Iterator[int]:
        """Restore `optimizer` and `scaler`, install the signal handlers, and yield the index of the next step.

        `epoch_size` is the number of training samples.
        """
        self.epoch_size = epoch_size
        for entry in self.log:
            self.update_epoch_losses(int(entry["step"]), entry["loss"])
        self.optimizer = optimizer
        self.scaler = scaler
        if self.start_step:
            # Only the state is restored: the parameter groups of a format-1 run lack parameters that were added later.
            optimizer.load_state_dict(optimizer.state_dict() | {"state": self.progress.optimizer["state"]})
            if self.progress.scaler:
                scaler.load_state_dict(self.progress.scaler)
        if get_rank() == 0:
            # Rewrite the log, since entries after the checkpoint's step would otherwise appear twice.
            with write_atomically(self.log_path) as temporary_path:
                temporary_path.write_text("".join(json.dumps(entry) + "\n" for entry in self.log))
        model = self.checkpoint.model
        self.sync_interval = CUDA_SYNC_INTERVAL if model.device.type == "cuda" else 1
        self.finite_buffers = [buffer.clone() for buffer in model.buffers()] if scaler.is_enabled() else []
        self.last_sync_time = time.monotonic()
        self.last_save_time = self.last_sync_time
        self.progress_bar = tqdm(
            desc=f"stage {model.stage}",
            total=self.plan.steps,
            initial=self.start_step,
            disable=None if get_rank() == 0 else True,
        )
        previous_handlers = {
            number: signal.signal(number, lambda *_: self.stop_requested.set()) for number in list_stop_signals()
        }
        try:
            with self.progress_bar:
                yield self.start_step
        finally:
            for number, handler in previous_handlers.items():
                signal.signal(number, handler)

    def time_batches(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        """Yield `batches`, and add the time spent waiting for each to `data_wait_seconds`."""
        request_time = time.monotonic()
        for batch in batches:
            self.data_wait_seconds += time.monotonic() - request_time
            yield batch
            request_time = time.monotonic()

    def finish_step(self, step: int, loss: Tensor) -> None:
        """Record `loss` once `step` steps are complete, then log, validate, save or stop if that is due."""
        self.pending_losses.append(loss)
        should_validate = step % self.validation_interval == 0 or step == self.plan.steps
        if step % self.sync_interval and not should_validate:
            return
        mean_loss, non_finite_count, should_stop = self.synchronise_ranks()
        should_save = should_stop or should_validate or time.monotonic() - self.last_save_time >= self.save_interval
        if self.scaler.is_enabled():
            self.revert_non_finite_buffers(non_finite_count)
        self.check_divergence(step, mean_loss, non_finite_count, should_save)
        if mean_loss is not None:
            self.update_epoch_losses(step, mean_loss)
        if get_rank() == 0:
            entry = None if mean_loss is None else self.log_step(step, mean_loss, should_validate)
            if should_save:
                self.save_run(step)
            self.display_step(entry)  # after saving, since printing fails once the terminal has hung up
        if should_stop and step < self.plan.steps:
            raise InputError(
                f"{self.output_path}: stopped and saved at step {step} of {self.plan.steps}. Add --resume to continue."
            )
        self.pending_losses = []
        self.data_wait_seconds = 0.0
        self.last_sync_time = time.monotonic()

    def synchronise_ranks(self) -> tuple[float | None, int, bool]:
        """Return the mean of all ranks' finite pending losses, the number of the others, and whether to stop."""
        losses = torch.stack(self.pending_losses).float()
        is_finite = losses.isfinite()
        stop_flag = losses.new_full((), self.stop_requested.is_set())
        totals = torch.stack([losses.where(is_finite, 0).sum(), is_finite.sum(dtype=losses.dtype), stop_flag])
        if dist.is_initialized():
            dist.all_reduce(totals)
        loss_sum, finite_count, stop_count = totals.tolist()
        mean_loss = loss_sum / finite_count if finite_count else None
        return mean_loss, len(losses) * get_world_size() - int(finite_count), stop_count > 0

    def revert_non_finite_buffers(self, non_finite_count: int) -> None:
        """Restore the buffers of the last sync if `non_finite_count` losses overflowed, and otherwise copy them.

        GradScaler skips the update of such a step, but its forward pass has already changed the batch-norm statistics.
        """
        for buffer, finite_buffer in zip(self.checkpoint.model.buffers(), self.finite_buffers, strict=True):
            if non_finite_count:
                buffer.copy_(finite_buffer)
            else:
                finite_buffer.copy_(buffer)

    def check_divergence(self, step: int, mean_loss: float | None, non_finite_count: int, check_weights: bool) -> None:
        """Raise InputError for non-finite weights, or for a non-finite loss that GradScaler does not recover from."""
        self.skipped_step_count = self.skipped_step_count + len(self.pending_losses) if mean_loss is None else 0
        if self.scaler.is_enabled():
            has_diverged = self.skipped_step_count >= min(MAX_SKIPPED_STEPS, self.plan.steps)
        else:
            has_diverged = non_finite_count > 0
        if check_weights and not has_diverged:
            weights = self.checkpoint.model.get_weights().values()
            has_diverged = not torch.stack([tensor.isfinite().all() for tensor in weights]).all()
        if has_diverged:
            state = f"the checkpoint is from step {self.progress.step}" if self.progress.step else "nothing was saved"
            raise InputError(f"{self.output_path}: training diverged by step {step}, and {state}. Try a lower --lr.")

    def update_epoch_losses(self, step: int, mean_loss: float) -> None:
        """Add the `mean_loss` of the steps up to `step` to the current epoch, and close each epoch that has ended."""
        step_count = step - self.last_loss_step
        self.last_loss_step = step
        self.epoch_loss_sum += mean_loss * step_count
        self.epoch_step_count += step_count
        if closed_count := step * self.plan.batch_size // self.epoch_size - len(self.epoch_losses):
            self.epoch_losses += [self.epoch_loss_sum / self.epoch_step_count] * closed_count
            self.epoch_loss_sum = 0.0
            self.epoch_step_count = 0

    def log_step(self, step: int, loss: float, should_validate: bool) -> dict[str, float]:
        """Append an entry for the steps since the last sync to the log and to TensorBoard, and return it."""
        seconds = time.monotonic() - self.last_sync_time
        entry = {
            "step": step,
            "loss": loss,
            "lr": self.optimizer.param_groups[0]["lr"],
            "seconds": seconds,
            "waited": self.data_wait_seconds,
            "rate": len(self.pending_losses) * self.plan.batch_size / seconds,
        }
        if should_validate and (accuracy := self.validate_model()) is not None:
            entry["validation"] = accuracy
        self.log.append(entry)
        with self.log_path.open("a") as file:
            file.write(json.dumps(entry) + "\n")
        if self.tensorboard_writer:
            for name in entry.keys() - {"step"}:
                self.tensorboard_writer.add_scalar(name, entry[name], step)
        return entry

    def display_step(self, entry: dict[str, float] | None) -> None:
        """Advance the progress bar and print the log's `entry`, which is None if no pending loss was finite."""
        step_count = len(self.pending_losses)
        self.progress_bar.update(step_count)
        if not entry:
            return
        step = entry["step"]
        self.progress_bar.set_postfix_str(f"loss {entry['loss']:.3f}, {entry['rate']:.0f} duets/s", refresh=False)
        if step - self.start_step == 3 * self.sync_interval:  # earlier intervals include start-up costs
            remaining_seconds = (self.plan.steps - step) * entry["seconds"] / step_count
            log_message(f"Estimated time remaining: {tqdm.format_interval(remaining_seconds)}")
        if "validation" in entry:
            log_message(
                f"Step {step}: loss {entry['loss']:.3f}, validation matching accuracy {entry['validation']:.1f}%"
            )

    def validate_model(self) -> float | None:
        """Return the validation accuracy, if there is one, and save the weights as .best.pt if it is the best yet."""
        if not self.validation_samples:
            return None
        accuracy = compute_matching_accuracy(self.checkpoint.model, self.validation_samples)
        if accuracy is not None and accuracy >= max((entry.get("validation", 0) for entry in self.log), default=0):
            save_checkpoint(get_run_file_path(self.output_path, ".best.pt"), replace(self.checkpoint, progress=None))
        return accuracy

    def save_run(self, step: int) -> None:
        """Write the checkpoint, with the optimizer and scaler state that --resume needs after `step` steps."""
        self.progress.step = step
        self.progress.finished = False
        self.progress.optimizer = self.optimizer.state_dict()
        self.progress.scaler = self.scaler.state_dict()
        save_checkpoint(self.output_path, self.checkpoint)
        self.last_save_time = time.monotonic()
