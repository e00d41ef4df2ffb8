"""Sees training, and decides what is a step, a stream and a run.

Each of these layers imports only from those below it:

- `watcher`: what the adapters call. It passes each event on.
- `replay`: writes a run's first bad step, before its update.
- `stalls`, `step`: a thread that notices a hang; the life of a step, and the guards.
- `script`: the script's settings, its own numbers, and the terms of its loss.
- `run`: gives a step its run, stream and number, and writes it.
- `inspection`, `probes`: show the checks the live model, and gather other evidence. These two may
  import each other.
- `params`: an optimizer's tensors, where their values lie, and their names.
- `core`: the patches, the tracing of calls, and a step's data.

An `OptimizerTracker` takes each step through these events:

- At backward, the loss is read and given to the optimizers whose gradients changed
  (`step/backward.py`).
- At the first clipping, or else at the update, the gradients are read once (`step/reader.py`).
  Figures are keyed by slot, which is a tensor's index in its `ParamSet`.
- Before the update, the step gets its run, stream and number, and the guards act
  (`step/locator.py`, `step/guards.py`).
- After the update, its `StepData` is queued. On CUDA its figures are `Pending` until they have
  reached the host.
- A block of steps at a time becomes records, is written, and is judged by the checks
  (`run/step_queue.py`).

What differs between optimizers is in `step/strategies.py`, `step/closures.py` and
`step/indirect.py`. Routine steps of a plain loop on a CPU take a shorter path: see `step/plan.py`.
"""
