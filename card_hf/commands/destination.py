"""Where a finished model goes: checked before the work starts, written by the main process after it."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from accelerate import PartialState
from huggingface_hub import create_repo
from huggingface_hub.errors import HFValidationError
from transformers.integrations import get_available_reporting_integrations

from card_hf.checkpoints.model_files import CONFIGS, holds_model, remove_model
from card_hf.commands.folders import claimed
from card_hf.errors import InputError, writing
from card_hf.reporting.report import AuditReport
from card_hf.scoring.model_scorer import SaveableScorer
from card_hf.training.checkpoints import remove_checkpoints
from card_hf.training.stages import OutputSettings

STAGING = ".saving"


class Destination:
    def __init__(self, settings: OutputSettings) -> None:
        self.directory = directory = settings.directory
        self.settings = settings
        self.repo_id: str | None = None
        if missing := set(settings.report_to) - set(get_available_reporting_integrations()):
            raise InputError(f"report_to names {', '.join(sorted(missing))}, which is unknown or not installed.")
        if directory is None:
            if settings.report_to:
                raise InputError("report_to needs an output_dir.")
            if settings.push_to_hub and not settings.hub_model_id:
                raise InputError("push_to_hub needs a hub_model_id or an output_dir.")
        elif not settings.overwrite:
            if holds_model(directory):
                raise InputError(f"{directory} already holds a model. Pass overwrite_output_dir to replace it.")
            # Beside the staging folder it is our own card, from a run that was killed while saving.
            if (directory / "README.md").exists() and not (directory / STAGING).exists():
                raise InputError(f"{directory} already holds a README.md. Pass overwrite_output_dir to replace it.")

    @property
    def keeps_the_model(self) -> bool:
        return self.directory is not None or self.settings.push_to_hub

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Hold the folder from the start of a run, so that a missing permission or another run costs no work."""
        with claimed(self.directory if PartialState().is_main_process else None):
            yield

    def create_repository(self) -> None:
        if self.settings.push_to_hub and PartialState().is_main_process:
            name = self.settings.hub_model_id or Path(self.directory or "").resolve().name
            try:
                self.repo_id = create_repo(name, private=self.settings.hub_private_repo, exist_ok=True).repo_id
            except HFValidationError as error:
                raise InputError(f"{name!r} is no valid hub_model_id: {error}") from error

    def publish(self, scorer: SaveableScorer, report: AuditReport | None) -> None:
        state = PartialState()
        if state.is_main_process and self.directory is not None:
            self._save(scorer, report, self.directory)
        state.wait_for_everyone()
        # After the last meeting, as an upload can outlast any timeout.
        if self.repo_id is not None:
            scorer.push_to_hub(self.repo_id)

    def _save(self, scorer: SaveableScorer, report: AuditReport | None, directory: Path) -> None:
        # An earlier model stays whole until the new one is on disk, and the config, which marks a model, moves last.
        staging = directory / STAGING
        shutil.rmtree(staging, ignore_errors=True)
        try:
            with writing(directory):
                scorer.save_pretrained(staging, repo_id=self.repo_id)
                if report is not None:
                    report.save(staging)
        except Exception:
            shutil.rmtree(staging, ignore_errors=True)
            raise
        remove_model(directory)
        for path in sorted(filter(Path.is_file, staging.rglob("*")), key=lambda path: path.name in CONFIGS):
            target = directory / path.relative_to(staging)
            target.parent.mkdir(parents=True, exist_ok=True)
            path.replace(target)
        shutil.rmtree(staging)
        remove_checkpoints(directory)
