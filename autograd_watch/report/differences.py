"""Finds the settings and the files in which runs differ, and puts that into words."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from autograd_watch.schema.records import TEXT_DIGEST, Setting

Settings = Mapping[str, Setting]

_FILE = "file."
_UNSET = "unset"
_SHORT_COMMIT = 8
_DERIVED = 2  # The rank of a setting that usually follows from another.
# These are left off a setting's name, where that stays unique.
_PREFIXES = ("args.", "cfg.", "config.", "hparams.", "trainer.", "trial.", "optimizer.")


def among(runs: Sequence[Settings]) -> list[dict[str, Setting]]:
    """Return, for each run, its settings that are not what most of the runs have.

    A setting that only repeats another, as `optimizer.lr` may repeat `args.lr`, is left out.
    """
    found: list[dict[str, Setting]] = [{} for _ in runs]
    seen: set[tuple[str | None, ...]] = set()
    for name in sorted({name: None for run in runs for name in run}, key=_rank):
        column = tuple(_shown(run, name) for run in runs)
        counts = Counter(filter(None, column)).most_common(2)
        if len(counts) < 2 or (column in seen and _rank(name) == _DERIVED):
            continue
        seen.add(column)
        (commonest, most), (_, next_most) = counts
        usual = commonest if most > next_most else None
        if usual is None and name.startswith(_FILE):  # The first run's is taken for the original.
            usual = next(filter(None, column))
        for own, run, value in zip(found, runs, column, strict=True):
            if value not in (usual, None):
                own[name] = run.get(name, _UNSET)
    return found


def in_words(differences: Settings, all_names: Sequence[str]) -> list[str]:
    """Return phrases such as "beta=8" and "vae.py edited"."""
    short_names = Counter(map(_short, all_names))
    phrases = []
    for name, value in differences.items():
        if name.startswith(_FILE):
            phrases.append(f"{name.removeprefix(_FILE)} edited")
        else:
            shown = _short(name) if short_names[_short(name)] == 1 else name
            phrases.append(f"{shown}={_text(name, value)}")
    return phrases


def between(a: Settings, b: Settings) -> Iterator[str]:
    """Yield a phrase for each difference between two runs, the files first."""
    if not (a and b):  # An earlier release recorded no settings.
        return
    for name in sorted({**a, **b}, key=_rank):
        if repr(a.get(name)) == repr(b.get(name)):
            continue
        if all(str(run.get(name)).startswith(TEXT_DIGEST) for run in (a, b)):
            yield f"{name} differs, and its text is not on record"
        elif not name.startswith(_FILE):
            yield f"{name} is {_text(name, a.get(name))} in A and {_text(name, b.get(name))} in B"
        elif name in a and name in b:
            yield f"{name.removeprefix(_FILE)} was edited"
        else:
            yield f"only {'A' if name in a else 'B'} loads {name.removeprefix(_FILE)}"


def _shown(run: Settings, name: str) -> str | None:
    """Return a setting as text, or None if its absence says nothing.

    An argument that a run lacks was unset, if that run recorded the script's settings at all.
    """
    if name in run:
        return repr(run[name])
    is_set_by_user = _rank(name) == 1
    return _UNSET if is_set_by_user and any(_rank(other) < _DERIVED for other in run) else None


def _rank(name: str) -> int:
    """Put files first, then what the user sets, then what follows from that, and then git."""
    if name.startswith(_FILE):
        return 0
    if name.startswith("git."):
        return _DERIVED + 1
    is_derived = name in ("batch_size", "dropout") or name.rpartition("/")[2].startswith(
        "optimizer"
    )
    return _DERIVED if is_derived else 1


def _short(name: str) -> str:
    return next((name.removeprefix(each) for each in _PREFIXES if name.startswith(each)), name)


def _text(name: str, value: Setting | None) -> str:
    if value is None:
        return _UNSET
    if isinstance(value, float):
        return f"{value:.12g}"
    return str(value)[:_SHORT_COMMIT] if name == "git.commit" else str(value)
