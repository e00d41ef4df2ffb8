"""The rules for a new optimizer: which stream it continues or gets, and what that is called.

When a new optimizer first steps:

- It continues a stream if it has the same parameters. It also does if it shares some that the
  stream has trained, and was built after that stream's last step.
- It gets a further stream if it was built before the run's last step and steps in the same thread,
  or if it trains another part of the same model.
- Optimizers that are built anew between the run's steps, as in an inner loop, share one further
  stream. So do those that hold only bare tensors while the run's model is alive.
- Any other begins a new training.

The router applies these rules. `created_at` and `last_tick` come from one counter, so they tell
whether an optimizer was built before or after a stream's last step.
"""

import threading
from collections.abc import Sequence

from torch import Tensor

from autograd_watch.capture.core.loop import TrainingLoop
from autograd_watch.capture.params import names
from autograd_watch.capture.params.param_set import ParamSource
from autograd_watch.capture.run.runs import Run
from autograd_watch.capture.run.stream import Signature, Stream
from autograd_watch.schema import records

MOST_EXPECTED_PEERS = 3
"""How many optimizers that have yet to step are expected to get a stream.

Some never step, and they must not use up a run's share of MLflow series.
"""


def continues(stream: Stream, source: ParamSource) -> bool:
    """Return whether the steps of `source` continue `stream`.

    They do if it has the same tensors, or if it was built after the stream's last step and has
    some that the stream has trained. An optimizer that overlaps but was built earlier works beside
    the stream, as in an InfoGAN.
    """
    ids = set(map(id, source.params.layout.tensors.alive()))
    if ids == stream.positions().keys():
        return True
    return source.created_at > stream.last_tick and not ids.isdisjoint(stream.trained())


def is_transient(run: Run, shapes: Signature, is_bare: bool, loop: TrainingLoop) -> bool:
    """Return whether a new optimizer is one of many that are built anew between the run's steps.

    It is if one with the same `shapes` has been seen there, while the run's own tensors are alive.
    It also is if it holds only bare tensors (no `Parameter`), while the run's model is alive.
    """
    lasting = [stream for stream in run.streams if stream not in run.transient_streams.values()]
    tensors_by_stream = [stream.tensors() for stream in lasting if stream.within(loop)]
    if shapes in run.transient_streams:
        return any(tensors_by_stream)
    return is_bare and any(map(names.in_a_model, tensors_by_stream))


def joins_training(run: Run, source: ParamSource, naming: names.Naming, loop: TrainingLoop) -> bool:
    """Return whether a new optimizer is part of the training in `run`, and not the next training.

    Where a framework numbers the steps, it is if the same loop is still counting up. Otherwise it
    is if it was built before a step that the run made in this thread, as in a GAN, or if it trains
    another part of the same model.
    """
    if loop.step() is not None:
        return any(stream.within(loop) and stream.foresee(loop) for stream in run.streams)
    this_thread = threading.current_thread()
    for stream in run.streams:
        if stream.retired:
            continue
        if source.created_at < stream.last_tick and stream.thread is this_thread:
            return True
        if not naming.family.isdisjoint(stream.trained()):
            return True
    return False


def describe_new_stream(
    run: Run, source: ParamSource, naming: names.Naming, yet_to_step: Sequence[list[Tensor]]
) -> records.Stream:
    """Return the description of a stream that is about to join `run`. Its tensors are added later.

    `yet_to_step` has the parameters of each optimizer that has no stream so far.
    """
    taken = run.queue.sink.stream_names
    # An optimizer and its wrapper have the same first parameter, and so count once.
    waiting = {id(parameters[0]) for parameters in yet_to_step} - source.params.ids
    return records.Stream(
        stream=names.unused(_preferred_name(run, source, naming), taken),
        separator=naming.separator,
        stage=list(source.stage or ()),
        model=naming.model,
        optimizer=source.kind,
        settings=source.settings(),
        names=[],
        shapes=[],
        dtypes=[],
        peers=len(run.streams) + 1 + min(len(waiting), MOST_EXPECTED_PEERS),
        first=not taken,
    )


def _preferred_name(run: Run, source: ParamSource, naming: names.Naming) -> str:
    """Name a stream after the user's class, or else the smallest module that holds its tensors."""
    if naming.label:
        return naming.label
    name = naming.part or "tensors"
    is_ambiguous = name in run.queue.sink.stream_names or name == naming.model
    # Two kinds of optimizer on one model, such as Muon and AdamW, are told apart by the kind.
    if is_ambiguous and any(
        other.description.optimizer != source.kind
        and not naming.family.isdisjoint(other.positions())
        for other in run.streams
    ):
        return source.kind
    return name
