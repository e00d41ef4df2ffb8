"""`autograd-watch ui`, which starts MLflow's UI if need be and prints the link to a run."""

from __future__ import annotations

import argparse
import contextlib
import http.client
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO, TYPE_CHECKING, NamedTuple

from autograd_watch.commands import common, live_view
from autograd_watch.core import config, console
from autograd_watch.core.errors import UserError
from autograd_watch.core.redact import redact, redact_uri

if TYPE_CHECKING:
    from autograd_watch.schema.records import Start

HELP = "start MLflow's UI and print the link to a run"

_HOST = "127.0.0.1"
_USUAL_PORTS = range(5000, 5020)


class _Overview(NamedTuple):
    """A page of MLflow's UI that lists an experiment's runs, and the words that introduce it."""

    words: str
    page: str


def declare(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        f"Start MLflow on {_HOST} with the store that holds the run, and print the link to its "
        "report. Ctrl-C stops it. If the run is on a server already, only print the link."
    )
    common.add_run_argument(parser)
    parser.add_argument("--port", type=_port, help="default: the first free one from 5000")
    parser.add_argument(
        "--live", action="store_true", help="serve the report alone, and keep it up to date"
    )
    parser.add_argument("--at", metavar="PLACE", help='as --live, and open at "layer=NAME&step=N"')


def _port(text: str) -> int:
    """Parse the value of `--port`."""
    if not (text.strip().isdecimal() and int(text) < 1 << 16):
        raise argparse.ArgumentTypeError(f"accepts a number up to 65535, not {text!r}")
    return int(text)


def main(args: argparse.Namespace) -> int:
    """Print the link to the run. For a store without a server, run one until Ctrl-C."""
    from autograd_watch.store import links, uris

    place = _place(args)
    with common.quiet_mlflow():
        if args.live or place:
            return live_view.serve(args, (_HOST, _free_port(args.port)), place)
        uri, page, all_runs = _find(args)
        if uris.is_server(uri):
            page = f"{links.address(uri)}/{page}"
            _print_hints(links.address(uri), all_runs)
        if not uris.has_no_ui(uri):  # It is a server or a managed service, so none is started.
            print(page)
            return 0
        port = _free_port(args.port)
        with contextlib.suppress(KeyboardInterrupt), _server(uri, port) as (process, log):
            console.say(f"starting MLflow on {redact_uri(uri)}. Ctrl-C stops it.")
            while process.poll() is None and not _is_ready(port):
                time.sleep(0.2)
            if process.poll() is None:
                print(f"http://{_HOST}:{port}/{page}", flush=True)
                _print_hints(f"http://{_HOST}:{port}", all_runs)
            if process.wait():
                log.seek(0)
                last = redact(log.read()[-300:].decode(errors="replace"))
                raise UserError(f"MLflow stopped with status {process.returncode}: {last}")
    return 0


def _place(args: argparse.Namespace) -> dict[str, str]:
    """Return the layer and step at which to open the report, from `--at` or the run's link."""
    from autograd_watch.report import places

    if args.at is None:
        return places.in_link(args.run) if "://" in (args.run or "") else {}
    place = places.in_link(f"#{config.unquoted(args.at)}")
    if not place:
        raise UserError(f'--at accepts a place such as "layer=fc1&step=40", not {args.at!r}')
    return place


def _print_hints(server: str, all_runs: _Overview | None) -> None:
    """Print the link to the overview of all runs, if there is one, and mention `--live`."""
    if all_runs is not None:
        console.say(f"{all_runs.words}: {server}/{all_runs.page}")
    console.say("for a report that keeps up with a running run, add --live")


def _find(args: argparse.Namespace) -> tuple[str, str, _Overview | None]:
    """Return the URI of the run's store, followed by the two results of `_pages`."""
    from autograd_watch.journal import lineage
    from autograd_watch.store import destination, lookup, naming, uris, variables

    run: list[Path] | naming.StoredRun  # Its local journals, or its place in a store.
    if args.run is None:
        local_runs = naming.local_runs(common.journal_folder())
        run = local_runs[-1] if local_runs else []
    else:
        run = naming.resolve(args.run, args.tracking_uri)
    if isinstance(run, naming.StoredRun):
        with variables.applied(run.variables):
            return run.uri, *_pages(run.uri, lookup.run_by_id(run.uri, run.run_id))
    start = lineage.first_record(run[-1]) if run else None
    uri = _store_uri(args.tracking_uri, start)
    advice = f"Deliver it with: autograd-watch sync {console.shell_word(run[-1])}" if run else ""
    if uris.is_yet_to_be_made(uri):
        otherwise = "Go to the folder in which the training ran, or give --tracking-uri."
        raise UserError(f"there is no MLflow store at {redact_uri(uri)}. {advice or otherwise}")
    if start is None:
        lookup.check(uri)
        return uri, *_pages(uri, None)
    with variables.applied(destination.workspace_of(start.target, uri)):
        if (ids := lookup.run_of_journal(uri, start)) is None:
            console.say(f"that run has not reached this store. {advice}")
        return uri, *_pages(uri, ids)


def _pages(uri: str, ids: tuple[str, str] | None) -> tuple[str, _Overview | None]:
    """Return the run's page in MLflow's UI, and the page of all its experiment's runs, if any.

    `ids` are the experiment's and the run's. Without them, the first page is the list of
    experiments. Pages are relative to the server, except that a managed service gets a whole link,
    or directions.
    """
    from autograd_watch.store import databricks, links, lookup, uris

    if uris.is_server(uri) or uris.has_no_ui(uri):
        if ids is None:
            return links.experiments_page(), None
        return links.report_page(*ids, lookup.report_of(uri, ids[1])), _overview(uri, ids[0])
    if ids is None:
        raise UserError(f"{redact_uri(uri)} has a UI of its own. Open it there.")
    if uris.is_databricks(uri):
        return databricks.run_url(uri, *ids), None
    return links.directions(uri, *ids)[1], None


def _overview(uri: str, experiment_id: str) -> _Overview:
    """Return the saved view or, for an experiment of the user's, a search for unhealthy runs."""
    from autograd_watch.store import links, lookup

    if not lookup.has_saved_view(uri, experiment_id):
        words = "its experiment's runs that are not healthy"
        return _Overview(words, links.unhealthy_runs_page(experiment_id))
    # MLflow forgets a shared view at a reload, until the reader has made it their own.
    words = """the health of all its experiment's runs ("Override saved view" keeps it)"""
    return _Overview(words, links.runs_page(experiment_id))


def _store_uri(given_uri: str | None, start: Start | None) -> str:
    """Return the store's URI: the one given, or else the journal's, or else the environment's."""
    from autograd_watch.store import destination, uris

    uri = destination.tracking_uri(given_uri or config.read({}).tracking_uri, os.getcwd())
    if given_uri is not None or start is None:
        return uri
    # The journal has its URI without credentials. The environment may have it with them.
    recorded = uris.pinned(start.target.tracking_uri, start.folder)
    moved = uris.is_yet_to_be_made(recorded)
    return uri if moved or redact_uri(uri) == redact_uri(recorded) else recorded


def _free_port(wanted: int | None) -> int:
    """Return a port that is free. Raise `UserError` if the `wanted` one is not."""
    candidates = (*_USUAL_PORTS, 0) if wanted is None else (wanted,)  # Port 0 means any free one.
    for port in candidates:
        with socket.socket() as probe, contextlib.suppress(OSError):
            if os.name == "posix":  # Otherwise a port stays refused for a minute after use.
                probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind((_HOST, port))
            return int(probe.getsockname()[1])
    raise UserError(f"port {wanted} is in use or not allowed. Leave out --port to get a free one.")


def _is_ready(port: int) -> bool:
    """Return whether MLflow's server answers. urllib is avoided, since it would use a proxy."""
    connection = http.client.HTTPConnection(_HOST, port, timeout=5)
    with contextlib.closing(connection), contextlib.suppress(OSError, http.client.HTTPException):
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    return False


@contextlib.contextmanager
def _server(uri: str, port: int) -> Iterator[tuple[subprocess.Popen[bytes], IO[bytes]]]:
    """Run MLflow's server during the block. Yield its process and the file with its output.

    The server is several processes, in a session of their own. Ctrl-C, SIGTERM and SIGHUP raise
    `KeyboardInterrupt` in this process, which then stops them all.
    """
    from autograd_watch.store import embedded, uris

    database = uris.sqlite_path(uri)
    if database is not None:
        embedded.follow_move(database)
    variables = {
        config.SWITCH: "0",
        "MLFLOW_BACKEND_STORE_URI": uri,  # Not an argument, since it can hold a password.
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",  # It would start a dozen more processes.
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")]),
    }
    command = [sys.executable, "-m", "mlflow", "server"]
    if os.name == "posix":  # Older MLflow refuses this on Windows, where it has one worker anyway.
        command += ["--workers", "1"]
    stop_signals = [each for each in signal.Signals if each.name in ("SIGTERM", "SIGHUP")]
    previous_handlers = {
        each: signal.signal(each, signal.default_int_handler) for each in stop_signals
    }
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(
            [*command, "--host", _HOST, "--port", str(port)],
            cwd=None if database is None else database.parent,
            env=os.environ | variables,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        try:
            yield process, log
        finally:
            _stop(process)
            for each, handler in previous_handlers.items():
                signal.signal(each, handler)


def _stop(process: subprocess.Popen[bytes]) -> None:
    """Terminate a process and all its descendants, and wait for it."""
    import psutil

    with contextlib.suppress(psutil.Error):
        parent = psutil.Process(process.pid)
        for each in [*parent.children(recursive=True), parent]:
            with contextlib.suppress(psutil.Error):
                each.terminate()
    process.wait()
