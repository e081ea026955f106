"""Serves the report and keeps it current. Other paths go to optuna-dashboard."""

import json
import re
import threading
from collections.abc import Callable, Iterable
from pathlib import Path
from socketserver import ThreadingMixIn
from typing import Any, NamedTuple
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer, make_server

import optuna
import optuna_dashboard

from autotune.errors import AutotuneError, InputError
from autotune.report import optuna_view, wording
from autotune.report.access import requiring_token
from autotune.report.live import running_trials
from autotune.report.page import render_report, trial_files
from autotune.storage.lock import held_since
from autotune.storage.study_dir import STUDY_FILE, load_study
from autotune.units import format_gib

OPTUNA_PATH = "/dashboard/studies/0"
_NOTE_PATH = re.compile(r"/api/studies/0(/\d+)?/note")
_BANNER = Path(__file__).with_name("optuna_banner.js")


class _Response(NamedTuple):
    body: bytes
    headers: list[tuple[str, str]]
    status: str = "200 OK"


def _text(text: str, kind: str, status: str = "200 OK") -> _Response:
    headers = [("Content-Type", f"{kind}; charset=utf-8"), ("X-Content-Type-Options", "nosniff")]
    return _Response(text.encode(errors="replace"), [*headers, ("Cache-Control", "no-store")], status)


def _json(value: Any, status: str = "200 OK") -> _Response:
    return _text(json.dumps(value), "application/json", status)


def dashboard_server(folder: Path, port: int, token: str) -> WSGIServer:
    app = requiring_token(_Dashboard(folder), token)
    try:
        return make_server("127.0.0.1", port, app, _Server, _QuietHandler)
    except OSError as error:
        raise InputError(f"Cannot listen on port {port}: {error.strerror}. Choose another --port.") from None


class _Server(ThreadingMixIn, WSGIServer):
    daemon_threads = True


class _QuietHandler(WSGIRequestHandler):
    def log_message(self, format: str, *args: Any) -> None:
        pass


class _Dashboard:
    def __init__(self, folder: Path) -> None:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self._folder, self._lock = folder, threading.Lock()
        self._study, self._notes = load_study(folder), optuna_view.read_notes(folder)
        self._version, self._running_numbers = "", [-1]

    def __call__(self, environ: dict[str, Any], start_response: Callable[..., Any]) -> Iterable[bytes]:
        try:
            with self._lock:
                self._catch_up()
                response = self._answer(environ)
        except (AutotuneError, OSError) as error:
            message = f"The study in {self._folder} cannot be read. Has it moved? {error}"
            response = _json({"reason": message}, "503 Service Unavailable")
        start_response(response.status, response.headers)
        return [response.body]

    def _catch_up(self) -> None:
        version = f"{(self._folder / STUDY_FILE).stat().st_mtime_ns} {held_since(self._folder)}"
        if version != self._version:
            self._study = load_study(self._folder)
        self._running = running_trials(self._study, self._folder)
        numbers = [trial.number for trial in self._running]
        if (version, numbers) != (self._version, self._running_numbers):
            self._storage = optuna_view.storage_of(self._study, self._folder, self._running)
            optuna_view.restore_notes(self._storage, self._study, self._notes)
            self._optuna = optuna_dashboard.wsgi(self._storage)
            self._version, self._running_numbers = version, numbers

    def _answer(self, environ: dict[str, Any]) -> _Response:
        method, path = environ["REQUEST_METHOD"], environ["PATH_INFO"].rstrip("/")
        if method == "PUT" and _NOTE_PATH.fullmatch(path):
            return self._save_note(environ)
        if method not in ("GET", "HEAD"):
            return _json({"reason": "The dashboard is read-only, except for notes."}, "403 Forbidden")
        if path in ("", "/content"):
            return _text(
                render_report(self._study, self._folder, live=self._version, bare=bool(path)), "text/html"
            )
        if path == "/live":
            return _json(self._state())
        if path == "/banner.js":
            return _text(_BANNER.read_text("utf-8"), "text/javascript")
        if path == "/api/studies/0":
            return self._study_detail(environ)
        if path.endswith("/param_importances"):  # A few guided trials are too few to estimate them.
            return _json({"param_importances": []})
        if path.startswith("/dashboard"):
            page = self._ask_optuna(environ | {"HTTP_IF_NONE_MATCH": "", "HTTP_IF_MODIFIED_SINCE": ""})
            kept = [
                (name, value)
                for name, value in page.headers
                if name.startswith("Content-") and "Len" not in name
            ]
            return _Response(
                page.body.replace(b"</body>", b'<script src="/banner.js"></script></body>'), kept
            )
        return self._trial_file(path[1:]) or self._ask_optuna(environ)

    def _state(self) -> dict[str, Any]:
        study, winner = self._study, self._study.recommendation.winner
        title = "Best so far" if study.trial_limit else "Winner"
        answer = f"{title}: {wording.describe(winner)}." if winner else "No winner."
        return {
            "version": self._version,
            "running": [str(trial) for trial in self._running],
            "answer": f"{answer} Budget: {format_gib(study.setup.budget.memory_gib)}.",
            "search": f"{study.setup.search_id} {study.setup.evidence}",
        }

    def _study_detail(self, environ: dict[str, Any]) -> _Response:
        asked = self._ask_optuna(environ)
        if not asked.status.startswith("200"):
            return asked
        every = json.loads(self._ask_optuna(environ | {"QUERY_STRING": ""}).body)["trials"]
        return _json(json.loads(asked.body) | {"best_trials": optuna_view.best_trials(self._study, every)})

    def _save_note(self, environ: dict[str, Any]) -> _Response:
        response = self._ask_optuna(environ)
        self._notes |= optuna_view.notes_in(self._storage, self._study)
        try:
            optuna_view.write_notes(self._folder, self._notes)
        except (AutotuneError, OSError) as error:
            return _json({"reason": f"The note lasts only until this server stops: {error}"}, "500 Not Saved")
        return response

    def _trial_file(self, name: str) -> _Response | None:
        """Serves a trial's file, but only if the report links to it."""
        if not name.startswith(self._study.setup.trial_folder(0).partition("/")[0]):
            return None
        for trial in self._study.trials:
            files = trial_files(self._study.setup, trial, self._folder)
            if name == files.get("log"):
                return _text((self._folder / name).read_text(errors="replace"), "text/plain")
            if name == files.get("trace"):
                return _Response((self._folder / name).read_bytes(), [("Content-Type", "application/gzip")])
        return None

    def _ask_optuna(self, environ: dict[str, Any]) -> _Response:
        began: list[Any] = []
        chunks = self._optuna(dict(environ), lambda status, headers, *_: began.extend([headers, status]))
        body = b"".join(chunks)
        getattr(chunks, "close", lambda: None)()
        return _Response(body, *began)
