"""One small adapter for each library. An adapter only translates; the watcher decides.

Each has `attach(module, watcher, patches)`, and is imported only once its library has been.
This module is loaded while Python starts, and so imports nothing: see `boot.py`.

Each patch is a way to harm a job, so each needs a reason. `status().patches` lists those in place.
This is what we learn from each:

- Torch's global step hooks, and `torch.autograd.backward`: the steps and the loss.
- `Optimizer.__init__` and `__setstate__`: that an optimizer exists, or that its state was loaded.
- `Optimizer.zero_grad`: that CUDA has zeroed gradients, which leaves their versions unchanged.
- Two helpers of clipping, and `GradScaler`: the raw gradients, and skipped steps.
- A scheduler's context, and `ReduceLROnPlateau.step`: a compiled step's learning rate, and that
  scheduler's metric.
- `Optimizer.state_dict`, and a helper of `torch.save`: where a restart begins, and which parameters
  are saved.
- A `DataLoader`'s iterator: the batch behind a finding, and the random state for a replay.
- Torch's registration hooks, and two constructors: the lines that declare modules, loaders and
  `ReduceLROnPlateau`.
- The anomaly mode and `Tensor`'s arithmetic operators, for a few forward passes: each operation's
  line, and the loss's terms.
- `Module.eval`, and briefly Python's profile function: evaluations, their variables, and calls of
  dropout, loss functions and `detach`.
- `ArgumentParser.parse_known_args`: which strings are choices, and so no secret.
- The scalar methods of other loggers, and MLflow's helper that starts a run unasked: the script's
  own numbers, and that its run has changed.
- A helper of re-entrant checkpointing: that it has cut the graph, which looks like `detach()`.
- A helper of `destroy_process_group`: that the ranks' key-value store is about to go.
- `sys.exit`, `threading.excepthook` and the setting of signal handlers: how the process ends.
- Parts of `multiprocessing`: how a child or a task ended. They also pass our options to children.
- Each framework's loop: its step numbers, epochs and loss weights.

`torch.utils.weakref` is patched to hide our weak references from `swap_tensors`. The guards patch
an optimizer's `step`, and `activations` adds a forward hook and patches `torch.compile`.
"""


class Adapter:
    """Says which adapter to attach when which module has been imported."""

    def __init__(self, name: str, trigger: str, source: str) -> None:
        self.name = name  # As `status()` shows it.
        self.trigger = trigger  # The module to wait for. Its package alone may load too early.
        self.source = source  # The adapter's module, in this folder.
        self.package = trigger.partition(".")[0]


# "torch" itself: when "torch.optim" has loaded, `torch.compiler` does not exist yet.
ADAPTERS = (
    Adapter("torch", "torch", "torch"),
    Adapter("fsdp", "torch.distributed.fsdp.fully_sharded_data_parallel", "fsdp"),
    Adapter("sharded_scaler", "torch.distributed.fsdp.sharded_grad_scaler", "sharded_scaler"),
    Adapter("pipelining", "torch.distributed.pipelining.stage", "pipelining"),
    Adapter("lightning", "lightning.pytorch", "lightning"),
    Adapter("pytorch_lightning", "pytorch_lightning", "lightning"),
    Adapter("fabric", "lightning.fabric", "fabric"),
    Adapter("lightning_fabric", "lightning_fabric", "fabric"),
    Adapter("fastai", "fastai.learner", "fastai"),
    Adapter("fastai1", "fastai.basic_train", "fastai1"),
    Adapter("transformers", "transformers.trainer", "transformers"),
    Adapter("accelerate", "accelerate.accelerator", "accelerate"),
    Adapter("torch_lr_finder", "torch_lr_finder.lr_finder", "torch_lr_finder"),
    Adapter("deepspeed", "deepspeed.runtime.engine", "deepspeed"),
    Adapter("keras", "keras", "keras"),
    Adapter("opacus", "opacus", "opacus"),
    Adapter("timm", "timm.utils", "timm"),
    Adapter("ignite", "ignite.engine", "ignite"),
    Adapter("optuna", "optuna", "optuna"),
)

# These tell of the script's settings and numbers. Programs that train nothing use their libraries
# too, so they start no session, and are attached only once torch has been imported.
SCRIPT_ADAPTERS = (
    Adapter("argparse", "argparse", "argparse"),
    Adapter("omegaconf", "omegaconf", "omegaconf"),
    Adapter("peft", "peft", "peft"),
    Adapter("mlflow", "mlflow.tracking.fluent", "mlflow"),
    Adapter("tensorboard", "torch.utils.tensorboard.writer", "tensorboard"),
    Adapter("tensorboardX", "tensorboardX.writer", "tensorboard"),
    Adapter("wandb", "wandb.sdk.wandb_run", "wandb"),
)
