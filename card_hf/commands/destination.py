"""Where a result goes: checked before the work starts, written by the main process after it."""

import os
from contextlib import AbstractContextManager
from pathlib import Path

from accelerate import PartialState
from huggingface_hub import HfApi
from transformers.integrations import get_available_reporting_integrations

from card_hf.checkpoints.model_files import files_in, holds_model
from card_hf.checkpoints.publishing import STAGING, open_repository, replacing_model, upload_model
from card_hf.commands.fitting_settings import FittingOptions
from card_hf.commands.folders import claimed
from card_hf.errors import InputError, writing
from card_hf.reporting.report import AuditReport
from card_hf.scoring.model_scorer import ModelScorer


class Destination:
    def __init__(self, options: FittingOptions, output_dir: str | os.PathLike[str] | None) -> None:
        self.options, self.directory = options, None if output_dir is None else Path(output_dir)
        self.repo_id: str | None = None
        if missing := set(options.report_to or ()) - set(get_available_reporting_integrations()):
            raise InputError(f"report_to names {', '.join(sorted(missing))}, which is unknown or not installed.")
        if (directory := self.directory) is None:
            if options.report_to:
                raise InputError("report_to needs an output_dir.")
            if options.push_to_hub and not options.hub_model_id:
                raise InputError("push_to_hub needs a hub_model_id or an output_dir.")
        elif not options.overwrite_output_dir:
            if holds_model(directory):
                raise InputError(f"{directory} already holds a model. Pass overwrite_output_dir to replace it.")
            # Beside the staging folder it is our own card, from a run that was killed while saving.
            if (directory / "README.md").exists() and not (directory / STAGING).exists():
                raise InputError(f"{directory} already holds a README.md. Pass overwrite_output_dir to replace it.")
        if options.hub_private_repo:
            self.create_repository()

    def claimed(self) -> AbstractContextManager[None]:
        """Hold the folder from the start of a run, so that a missing permission or another run costs no work."""
        return claimed(self.directory if PartialState().is_main_process else None)

    def create_repository(self) -> None:
        """To be called once the input is accepted, so that a refused run leaves no empty public repository."""
        if self.options.push_to_hub and PartialState().is_main_process:
            name = self.options.hub_model_id or Path(self.directory or "").resolve().name
            self.repo_id = open_repository(HfApi(), name, self.options.hub_private_repo)

    def publish(self, scorer: ModelScorer, report: AuditReport) -> None:
        """Save the model with its report, and push it without."""
        if PartialState().is_main_process and self.directory is not None:
            with writing(self.directory), replacing_model(self.directory) as folder:
                scorer.save_pretrained(folder, repo_id=self.repo_id)
                names = files_in(folder)
                report.save(folder)
        PartialState().wait_for_everyone()
        # After the last meeting, as an upload can outlast any timeout.
        if self.repo_id is not None and self.directory is None:
            scorer.push_to_hub(self.repo_id)
        elif self.repo_id is not None and self.directory is not None:
            upload_model(HfApi(), self.repo_id, self.directory, names, commit_message="Upload reward model")
