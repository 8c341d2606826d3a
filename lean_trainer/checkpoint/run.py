"""A run's folder: which files are the run's own, which checkpoint it resumes from, and which ones it keeps."""

import itertools
import json
import logging
import math
import os
import re
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from lean_trainer.checkpoint import state
from lean_trainer.checkpoint.export import MARKER
from lean_trainer.checkpoint.files import (
    DamagedCheckpoint,
    Saved,
    holds_other_files,
    read_manifest,
    replacing,
    undo_half_replacement,
    writing,
)
from lean_trainer.checkpoint.frozen import FrozenFiles, fingerprint
from lean_trainer.checkpoint.saving import Writer
from lean_trainer.checkpoint.settings import EXPLANATIONS, SCORING, Settings, as_stored, changes
from lean_trainer.errors import UsageError
from lean_trainer.runtime.ranks import Ranks
from lean_trainer.runtime.records import read_records

logger = logging.getLogger("lean_trainer")
Record = Mapping[str, Any]
Export = Callable[[Path], object]
LOCK, CONFIG, METRICS, CURVES, COMPLETIONS = ".lock", "config.json", "metrics.jsonl", "curves.png", "completions.jsonl"
FINAL, BEST, BEST_RECORD = "final", "best", "best.json"
NOT_OURS = "which no run here wrote"


@dataclass
class Notes:
    """What a run must remember of its folder. They are kept in config.json, under "folder"."""

    claimed: list[str] = field(default_factory=list)  # of the names that only some runs write, those that are ours
    kept: list[int] = field(default_factory=list)  # the checkpoints that an earlier command asked to keep
    comparable_from: int = 0  # the first step that was evaluated as the run now is
    final: list[Any] | None = None  # the step that final/ is from, and the settings that it was exported with
    tracker_runs: dict[str, str] = field(default_factory=dict)  # the run's id in W&B or MLflow
    derived: list[str] = field(default_factory=list)  # the keys of config.json that are no field of the run's config


class RunFolder:
    """Every rank calls the public methods, in the same order, except `claim` and `remember_tracker_run`."""

    def __init__(self, path: Path, ranks: Ranks, *, buffer_gib: float | None = None) -> None:
        self.path, self.ranks, self.checkpoints = path, ranks, path / "checkpoints"
        self.writer = Writer(ranks, buffer_gib)
        self.config: Settings = {}  # config.json, which is the last command's until `begin`
        self.notes = Notes()
        self._best: Record = {}  # the record of the step that best/ is from

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The operating system releases the lock however the process ends. One rank may leave the block alone."""

        def lock() -> None:
            try:
                # Made before any other rank looks for it, because NFS caches that a name is missing.
                self.checkpoints.mkdir(parents=True, exist_ok=True)
                stack.enter_context(FileLock(self.path / LOCK, timeout=0))
            except Timeout:
                raise UsageError(f"Another run is using {self.path}. Wait, or choose another output_dir.") from None
            except OSError as error:
                raise UsageError(f"Can't use {self.path} as output_dir: {error}") from None

        with ExitStack() as stack:
            self.ranks.on_main(lock)
            if self.ranks.agree(not (self.path / LOCK).exists()):
                raise UsageError(f"Not every rank sees {self.path}. Several nodes need it on a shared file system.")
            stack.callback(self.writer.close)  # no thread may write once the lock is released
            yield

    # Resuming

    def resume(self, learners: Mapping[str, Saved], settings: Settings, *, accept: bool) -> Any:
        """Load the newest whole checkpoint, and return its loop state, or None if the run is new."""
        paths, self.config, self.notes = self.ranks.on_main(self._survey)
        damaged: dict[Path, str] = {}
        for path in reversed(paths):
            try:
                loop = read_manifest(path)["loop"]
                self._compare(loop["settings"], settings, accept)
                manifest = state.load(path, learners)
            except DamagedCheckpoint as error:
                damaged[path] = str(error)
                continue
            self.writer.frozen = FrozenFiles(path, manifest["tensors"], manifest["files"], fingerprint(learners))
            for each, problem in damaged.items():
                self._warn(f"{problem}. Falling back to {path.name}.")
                self.ranks.on_main(partial(_set_aside, each, "damaged"))
            return loop
        if damaged:
            problems = "; ".join(damaged.values())
            raise UsageError(f"No checkpoint is whole: {problems}. Choose another output_dir to start again.")
        # An attempt that ended before its first save. If it took no step, there is nothing to lose.
        if self.ranks.on_main(lambda: any(record["step"] for record in read_records(self.path / METRICS))):
            self._compare(self.config, settings, accept)
            self._warn(f"The run in {self.path} saved no checkpoint, so it starts again.")
        return None

    def _survey(self) -> tuple[list[Path], Settings, Notes]:
        """The checkpoints, and what config.json holds. It refuses a folder where a run would replace others' files."""
        self._remove_leftovers()
        paths, config = list(self._steps().values()), _read_json(self.path / CONFIG)
        is_a_run = {"train_data", "trainable_tensors"} <= config.keys() if config else bool(paths)
        for name in (FINAL, CONFIG, METRICS, CURVES):
            if not is_a_run or (name == FINAL and not paths):
                self._require_absent(name, NOT_OURS if paths else "but no checkpoint to resume")
        if "folder" in config:
            notes = Notes(**config.pop("folder"))
        else:
            notes = self._notes_of_earlier_release(config, paths) if is_a_run else Notes()
        if not (self.path / FINAL).exists():
            notes.final = None
        return paths, as_stored(config), notes

    def _notes_of_earlier_release(self, config: Settings, paths: list[Path]) -> Notes:
        notes = Notes(claimed=[BEST, BEST_RECORD] if (self.path / BEST / MARKER).exists() else [])
        with suppress(OSError), (self.path / COMPLETIONS).open("rb") as file:
            notes.claimed += [COMPLETIONS] if b'{"step": '.startswith(file.read(9)) else []
        with suppress(OSError, IndexError):
            if (self.path / FINAL / MARKER).stat().st_mtime >= paths[-1].stat().st_mtime:
                notes.final = _export_note(max(self._steps()), config)
        return notes

    def _compare(self, stored: Settings, settings: Settings, accept: bool) -> None:
        if not (changed := changes(stored, settings)):
            return
        listed = "; ".join(changed.values())
        if not accept:
            why = "".join(f"{EXPLANATIONS[name]} " for name in changed if name in EXPLANATIONS)
            raise UsageError(
                f"{self.path} holds a run with other settings: {listed}. {why}"
                "Choose another output_dir, or pass --accept-changes (accept_changes=True) to go on with these."
            )
        self._warn(f"Going on with changed settings: {listed}.")

    def is_complete(self, step: int, config: Settings) -> bool:
        """Whether the folder has all that a run with this config writes, if it ends at `step`."""
        names = [CURVES, BEST, BEST_RECORD] if config["keep_best"] else [CURVES]
        return (
            self.notes.final == _export_note(step, config)
            and config["keep_best"] in (None, self.config.get("keep_best"))
            and self.ranks.on_main(lambda: all((self.path / name).exists() for name in names))
        )

    def scores_otherwise(self, config: Settings) -> bool:
        return bool(SCORING & changes(self.config, config).keys())

    def begin(self, config: Settings, *, step: int, is_evaluated: bool, keep_last_is_set: bool) -> None:
        """Write config.json. What the last command kept stays, unless this one asks to keep fewer."""
        earlier, notes = self.config, self.notes
        if earlier.get("keep_last", 0) > config["keep_last"]:
            notes.kept = [] if keep_last_is_set else self.ranks.on_main(lambda: list(self._steps()))
        scores_otherwise = self.scores_otherwise(config)
        if earlier.get("keep_best") and (scores_otherwise or earlier["keep_best"] != config["keep_best"]):
            notes.kept += self.ranks.on_main(self._best_steps)
        if scores_otherwise or notes.comparable_from > step:
            notes.comparable_from = step + 1 if is_evaluated else step
        if notes.final and notes.final[0] > step:  # the run has gone back to an earlier checkpoint
            notes.final = None
        self.config = as_stored(config)
        for name in (BEST, BEST_RECORD) if config["keep_best"] else ():
            self.ranks.on_main(partial(self.claim, name))
        self.ranks.on_main(self._write_config)

    def claim(self, name: str) -> None:
        """Before a run first writes a file that not every run does."""
        if name in self.notes.claimed:
            return
        self._require_absent(name)
        self.notes.claimed.append(name)
        self._write_config()

    def remember_tracker_run(self, tracker: str, run_id: str) -> None:
        self.notes.tracker_runs[tracker] = run_id
        self._write_config()

    def _require_absent(self, name: str, reason: str = NOT_OURS) -> None:
        if os.path.lexists(self.path / name):
            raise UsageError(f"{self.path} holds {name}, {reason}. Move it, or choose another output_dir.")

    def _write_config(self) -> None:
        _write_json(self.path / CONFIG, self.config | {"folder": asdict(self.notes)})

    def _warn(self, text: str) -> None:
        if self.ranks.is_main:
            logger.warning("%s", text)

    # Checkpoints

    def save(self, learners: Mapping[str, Saved], loop: dict[str, Any], *, prune: bool, background: bool) -> None:
        path, stored = self.checkpoints / f"step-{loop['step']:06d}", json.loads(json.dumps(loop, default=str))
        self.writer.save(path, learners, stored, background=background, afterwards=self._prune if prune else None)

    def _steps(self) -> dict[int, Path]:
        """The checkpoints by step, oldest first."""
        names = (re.fullmatch(r"step-(\d{6,})", path.name) for path in self.checkpoints.glob("step-*"))
        return dict(sorted((int(name[1]), self.checkpoints / name[0]) for name in names if name))

    def _prune(self) -> None:
        kept = self.notes.kept + self._best_steps()
        for step, path in list(self._steps().items())[: -self.config["keep_last"]]:
            if not (step in kept or path.is_symlink() or holds_other_files(path)):
                path.rename(path.with_name(f".{path.name}.deleted"))  # so that a kill leaves no half checkpoint
        self._remove_leftovers()

    def _remove_leftovers(self) -> None:
        for path in list(self.checkpoints.glob(".step-*")):
            if path.suffix == ".replaced":  # a step can be saved twice
                undo_half_replacement(self.checkpoints / path.stem.removeprefix("."))
            if path.suffix in (".partial", ".replaced", ".deleted"):
                shutil.rmtree(path, ignore_errors=True)

    # Exports

    def export_final(self, step: int, export: Export) -> None:
        if self.notes.final != (note := _export_note(step, self.config)):
            self.ranks.on_main(partial(_set_aside_if_edited, self.path / FINAL))
            export(self.path / FINAL)
            self.notes.final = note
            self.ranks.on_main(self._write_config)

    def export_if_best(self, record: Record, export: Export) -> None:
        """Export the current weights if their record is the best so far. best.json is absent in the meantime."""
        # The main rank decides, since a metric such as a speed differs between ranks.
        if self.ranks.on_main(lambda: self._cost(record) < self._cost(self._best)):
            self.ranks.on_main(self._make_room_for_best)
            export(self.path / BEST)
            self.ranks.on_main(lambda: _write_json(self.path / BEST_RECORD, record))
            self._best = dict(record)

    def _make_room_for_best(self) -> None:
        with writing(self.path / BEST_RECORD):
            (self.path / BEST_RECORD).unlink(missing_ok=True)
        _set_aside_if_edited(self.path / BEST)

    def restore_best(self, learners: Mapping[str, Saved], export: Export) -> None:
        """Bring best/ up to date, if a kill interrupted it or the run had none. The learners end as they began."""
        self._best, better, newest = self.ranks.on_main(self._survey_best)
        if better is None:
            return
        try:
            if better != newest:
                state.load(better, learners)
        except DamagedCheckpoint as error:
            return self._warn(f"{error}, so {self.path / BEST} can't be made from it.")
        self.export_if_best(_record_of(better), export)
        if better != newest:
            state.load(newest, learners)

    def _survey_best(self) -> tuple[Record, Path | None, Path]:
        """The record of what best/ holds, the checkpoint that is better if there is one, and the newest."""
        steps, record = self._steps(), _read_json(self.path / BEST_RECORD)
        # A kill can leave the export of a step whose checkpoint never appeared. That step is taken again.
        if not (self.path / BEST).exists() or record.get("step", math.inf) > max(steps):
            record = {}
        elif not self._is_comparable(record):
            _set_aside(self.path / BEST_RECORD, "earlier")
            aside = _set_aside(self.path / BEST, "earlier")
            self._warn(f"The evaluation has changed, so the best is chosen anew. The best so far is now in {aside}.")
        best = self._best_steps()
        is_better = best and self._cost(_record_of(steps[best[0]])) < self._cost(record)
        return record, steps[best[0]] if is_better else None, steps[max(steps)]

    def _best_steps(self) -> list[int]:
        """The earliest of the best checkpoints, or none if none has the metric."""
        if not self.config.get("keep_best"):
            return []
        costs = {step: self._cost(_record_of(path)) for step, path in self._steps().items()}
        return sorted((step for step in costs if costs[step] < math.inf), key=costs.__getitem__)[:1]

    def _is_comparable(self, record: Record) -> bool:
        return ":eval_" not in self.config["keep_best"] or record["step"] >= self.notes.comparable_from

    def _cost(self, record: Record) -> float:
        """Lower is better. It is infinite where the metric is missing, NaN, or from another evaluation."""
        direction, _, metric = self.config["keep_best"].partition(":")
        with suppress(KeyError, TypeError, ValueError):
            if self._is_comparable(record) and not math.isnan(value := float(record[metric])):
                return value if direction == "min" else -value
        return math.inf


def _export_note(step: int, config: Settings) -> list[Any]:
    return [step, config.get("merge_lora"), config.get("export_dtype", "fp32")]


def _record_of(checkpoint: Path) -> Record:
    with suppress(DamagedCheckpoint, KeyError, TypeError):
        return read_manifest(checkpoint)["loop"]["record"]
    return {}


def _read_json(path: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads(path.read_bytes()))
    return {}


def _write_json(path: Path, contents: Mapping[str, Any]) -> None:
    with replacing(path) as temporary:
        temporary.write_text(json.dumps(contents, indent=1, default=str), encoding="utf-8")


def _set_aside(path: Path, why: str) -> Path:
    """Rename what is in the way. Deleting it is up to the user."""
    names = (path.with_name(f"{why}-{number}-{path.name}") for number in itertools.count(1))
    with writing(path):
        return path.rename(next(name for name in names if not name.exists()))


def _set_aside_if_edited(export: Path) -> None:
    """An export's marker lists its files, and is the last one written."""
    if not export.exists():
        return
    with suppress(OSError):
        listed, written = (export / MARKER).read_text(encoding="utf-8").splitlines(), (export / MARKER).stat().st_mtime
        has_new_files = not set(os.listdir(export)) <= {MARKER, *listed}
        if not has_new_files and all(file.lstat().st_mtime <= written for file in export.rglob("*")):
            return
    logger.warning("%s was edited after the run wrote it, and is kept as %s.", export, _set_aside(export, "edited"))
