"""Where a finished model goes: checked before the work starts, written by the main process after it."""

import tempfile
from pathlib import Path

from accelerate import PartialState
from huggingface_hub import create_repo
from transformers.utils import CONFIG_NAME

from card_hf.auditing.report import AuditReport
from card_hf.errors import InputError
from card_hf.scoring.scorer import CardScorer
from card_hf.training.options import TrainOptions


class Destination:
    def __init__(self, directory: Path | None, options: TrainOptions) -> None:
        self.directory = directory
        self.options = options
        self.repo_id: str | None = None
        if directory is None:
            if options.keeps_runs:
                raise InputError("report_to, vae_save_steps and resume_from_checkpoint need an output_dir.")
            if options.push_to_hub and not options.hub_model_id:
                raise InputError("push_to_hub needs a hub_model_id or an output_dir.")
        elif directory.is_file():
            raise InputError(f"The output_dir {directory} is a file.")
        elif not options.overwrite_output_dir:
            for name, content in ((CONFIG_NAME, "a model"), ("README.md", "a README.md")):
                if (directory / name).exists():
                    raise InputError(f"{directory} already holds {content}. Pass overwrite_output_dir to replace it.")

    def prepare(self) -> None:
        """Create the folder and the repository now, so that a missing permission costs no training."""
        if not PartialState().is_main_process:
            return
        if self.directory is not None:
            self.directory.mkdir(parents=True, exist_ok=True)
        if self.options.push_to_hub:
            name = self.options.hub_model_id or Path(self.directory or "").resolve().name
            self.repo_id = create_repo(name, private=self.options.hub_private_repo, exist_ok=True).repo_id

    def publish(self, scorer: CardScorer, report: AuditReport | None) -> None:
        state = PartialState()
        if state.is_main_process and self.directory is not None:
            self._save(scorer, report, self.directory)
        if self.repo_id is not None:
            scorer.push_to_hub(self.repo_id)
        state.wait_for_everyone()

    def _save(self, scorer: CardScorer, report: AuditReport | None, directory: Path) -> None:
        # An earlier model stays whole until the new one is on disk, and the config, which marks a model, moves last.
        with tempfile.TemporaryDirectory(dir=directory, prefix=".saving-") as staging:
            scorer.save_pretrained(staging, repo_id=self.repo_id)
            if report is not None:
                report.save(staging)
            (directory / CONFIG_NAME).unlink(missing_ok=True)
            for path in sorted(Path(staging).iterdir(), key=lambda path: path.name == CONFIG_NAME):
                path.replace(directory / path.name)
