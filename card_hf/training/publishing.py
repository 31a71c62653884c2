"""How our trainers save and push."""

import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi
from huggingface_hub.constants import REPOCARD_NAME
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.integrations.integration_utils import TensorBoardCallback, default_logdir

from card_hf.checkpoints.model_files import files_in
from card_hf.checkpoints.publishing import open_repository, replacing_model, upload_model

# The one folder that `hf upload` leaves out.
UNPUBLISHED = ".cache/huggingface"


class PathlessState(TrainerState):
    def save_to_json(self, json_path: str) -> None:
        TrainerState(**asdict(self) | {"best_model_checkpoint": None}).save_to_json(json_path)


class BestByStep(TrainerCallback):
    """Keeps the best checkpoint's path out of `trainer_state.json`. A resumed run finds it again by its step."""

    def __init__(self, *folders: Path) -> None:
        self.folders = folders

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        state.__class__ = PathlessState
        places = (folder / f"checkpoint-{state.best_global_step}" for folder in self.folders)
        state.best_model_checkpoint = next((str(each) for each in places if each.is_dir()), state.best_model_checkpoint)


class PublishingTrainer(Trainer):
    """`Trainer` uploads all of `output_dir` and deletes nothing, so an older adapter would load instead."""

    hub_model_id: Any
    _upload: Any = None  # of the latest checkpoint, in the background

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        folder = Path(self.args.output_dir)
        for each in self.callback_handler.callbacks:
            # Its logs hold the arguments, and their names the host's.
            if isinstance(each, TensorBoardCallback) and UNPUBLISHED not in folder.as_posix():
                each.logging_dir = each.logging_dir or str(folder / UNPUBLISHED / default_logdir())
        is_named = isinstance(resume_from_checkpoint, str | os.PathLike)
        self.pop_callback(BestByStep)
        self.add_callback(BestByStep(Path(resume_from_checkpoint).parent if is_named else folder, folder))
        return super().train(resume_from_checkpoint, *args, **kwargs)

    def save_beside_model(self, folder: Path) -> None:
        """For a subclass to add its own files to the model's."""

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        if not self.args.should_save:
            super().save_model(output_dir, True)
        else:
            with replacing_model(output_dir or self.args.output_dir) as folder:
                super().save_model(str(folder), True)
                # The pickled arguments and PEFT's blank card hold local paths.
                for path in files_in(folder, ["training_args.bin", REPOCARD_NAME]).values():
                    path.unlink()
                self.save_beside_model(folder)
                self._model_files = list(files_in(folder))
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save")

    def init_hf_repo(self, token: str | None = None, private: bool | None = None) -> None:
        if self.is_world_process_zero():
            name = self.hub_model_id or self.args.hub_model_id or Path(self.args.output_dir).absolute().name
            private = self.args.hub_private_repo if private is None else private
            self.hub_model_id = open_repository(HfApi(token=token or self.args.hub_token), name, private)

    def push_to_hub(
        self,
        commit_message: str | None = "End of training",
        blocking: bool = True,
        token: str | None = None,
        revision: str | None = None,
        private: bool | None = None,
        **for_card: Any,
    ) -> Any:
        """As `Trainer.push_to_hub`, but only the model and its card go up, and they replace an older model."""
        self.callback_handler.on_push_begin(self.args, self.state, self.control)
        self.init_hf_repo(token, private)
        self.save_model(_internal_call=True)
        if not self.is_world_process_zero():
            return None
        self.create_model_card(**{"model_name": self.hub_model_id.rpartition("/")[2]} | for_card)
        self._finish_current_push()
        return upload_model(
            HfApi(token=token or self.args.hub_token),
            self.hub_model_id,
            self.args.output_dir,
            [*self._model_files, REPOCARD_NAME],
            commit_message=commit_message,
            revision=revision or self.args.hub_revision,
            run_as_future=not blocking,
        )

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        args = self.args
        is_busy = self._upload is not None and not self._upload.done() and not args.hub_always_push
        if self.is_world_process_zero() and args.hub_strategy != "end" and not is_busy:
            self.callback_handler.on_push_begin(args, self.state, self.control)
            self._finish_current_push()
            api, message = HfApi(token=args.hub_token), f"Training in progress, step {self.state.global_step}"
            commit = {"commit_message": message, "revision": args.hub_revision, "run_as_future": True}
            self._upload = upload_model(api, self.hub_model_id, checkpoint_folder, self._model_files, **commit)
            if args.hub_strategy != "every_save":
                place = "last-checkpoint" if args.hub_strategy == "checkpoint" else Path(checkpoint_folder).name
                self._upload = api.upload_folder(
                    repo_id=self.hub_model_id, folder_path=checkpoint_folder, path_in_repo=place, **commit
                )

    def _finish_current_push(self) -> None:
        if self._upload is not None:
            self._upload.exception()  # As in `Trainer`, a failed upload on the way does not end the run.
