"""`fit`, `validate`, `test` and `predict`, on Lightning's own parser and Trainer."""

import contextlib
import functools
import json
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import lightning
import yaml
from jsonargparse import ArgumentError
from lightning.pytorch.accelerators import CUDAAccelerator
from lightning.pytorch.callbacks import ProgressBar as AnyProgressBar
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.strategies import ModelParallelStrategy
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from lit_tasks.checkpoint import ENTRY, class_path, refuse_checkpoint_as_output
from lit_tasks.cli import launch, run_folder, watchdog
from lit_tasks.cli.arguments import CommandLine
from lit_tasks.cli.errors import plain_endings, quiet_lightning, reword
from lit_tasks.cli.layering import arguments_for, open_checkpoint
from lit_tasks.cli.progress import ProgressBar, StartOfRun, TimeLimit
from lit_tasks.device import cuda_precision
from lit_tasks.errors import UserError, check_range
from lit_tasks.files import write_text
from lit_tasks.task import Task

CONFIG_VERSION = 1


class TaskCLI(LightningCLI):
    """Parses one verb and builds its objects. The callbacks are passed in, since this package cannot import them."""

    def __init__(
        self,
        command: CommandLine,
        checkpoints: type[lightning.Callback],
        lora: type[lightning.Callback],
        preemption: type[lightning.Callback],
        fit_callbacks: Sequence[Callable[[], lightning.Callback]],
        prediction_writer: Callable[[Any, str | None], lightning.Callback],
    ) -> None:
        self._command, self._verb = command, command.verb
        self._checkpoints, self._fit_callbacks, self._prediction_writer = checkpoints, fit_callbacks, prediction_writer
        self._lora, self._preemption = lora, preemption
        self._cleanup = contextlib.ExitStack()
        self._saved, self._checkpoint = open_checkpoint(command.checkpoint, self._cleanup)
        with quiet_lightning():
            super().__init__(
                args=arguments_for(command, self._saved),
                run=False,
                save_config_callback=None,
                seed_everything_default=0,
                auto_configure_optimizers=False,
                load_from_checkpoint_support=False,
                trainer_defaults={"num_sanity_val_steps": 0, "enable_model_summary": False, "log_every_n_steps": 10},
                parser_kwargs={
                    "prog": f"lightning {self._verb}",
                    "exit_on_error": False,
                    "allow_abbrev": False,
                    "description": _describe(self._verb),
                },
            )

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_argument("--config_version", type=int, default=CONFIG_VERSION, help="The format of a saved config.")
        parser.add_argument("--ckpt_path", type=str | None, help="The checkpoint to resume, score or predict with.")
        parser.add_class_arguments(self._checkpoints, "checkpoints")
        parser.add_class_arguments(self._lora, "lora")
        if self._verb == "predict":
            parser.add_argument("--input", type=str, required=True, help="A file, a folder, or a table of files.")
            parser.add_argument("--output", type=str | None, help="A CSV file for images, or a folder for audio.")
        elif self._verb != "fit":
            parser.add_argument("--output", type=str | None, help="Also write the scores to this JSON file.")

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        try:
            self.config = parser.parse_args(args)
        except ArgumentError as error:
            raise UserError(reword(str(error), self._verb)) from error
        seed, saved_seed = self.config.seed_everything, self._saved.get(ENTRY, {}).get("seed")
        check_range("seed_everything", seed, 0, 2**32 - 1)
        if self._verb == "fit" and saved_seed not in (None, seed):
            raise UserError(
                f"--seed_everything is {seed} here and {saved_seed} in the checkpoint, which keeps its own."
            )
        if self.config.get("output") is not None:
            refuse_checkpoint_as_output(Path(self.config.output))
        if self.config.config_version > CONFIG_VERSION:
            raise UserError(f"The config has version {self.config.config_version}. Upgrade lit-tasks to read it.")

    def instantiate_classes(self) -> None:
        try:
            super().instantiate_classes()
        except (ValueError, TypeError, MisconfigurationException) as error:
            self._cleanup.close()
            cause = next((each for each in _causes(error) if isinstance(each, UserError)), error)
            raise UserError(str(cause)) from error

    def instantiate_trainer(self, **kwargs: Any) -> lightning.Trainer:
        settings = dict(self.config_init.trainer)
        launch.follow_launcher(settings)
        if settings["strategy"] == "fsdp":
            settings["strategy"] = ModelParallelStrategy()
        given = settings["callbacks"] or []
        ours: list[lightning.Callback] = list(given) if isinstance(given, list) else [given]
        if not any(isinstance(callback, self._preemption) for callback in ours):
            ours.append(self._preemption())
        if settings["enable_progress_bar"] is not False and not any(isinstance(c, AnyProgressBar) for c in ours):
            ours.append(ProgressBar())
        if settings["max_time"] is not None:
            ours.append(TimeLimit(settings["max_time"]))
            settings["max_time"] = None
        if self._verb == "fit" and settings["precision"] is None and _uses_cuda(settings["accelerator"]):
            forks = str(settings["strategy"]).startswith(("ddp_fork", "ddp_notebook"))
            settings["precision"] = cuda_precision(self.model, forks)
            if settings["precision"] == "16-mixed" and isinstance(settings["strategy"], ModelParallelStrategy):
                settings["precision"] = "bf16-mixed"  # that strategy has no gradient scaler
        if self._verb == "fit" and not settings["fast_dev_run"]:
            ours += self._prepare_run(settings)
        else:
            settings["logger"] = False if settings["logger"] is None else settings["logger"]
        if self._verb == "predict":
            output = Path(self.config.output or "predictions.csv").expanduser()
            if output.is_file() and output.resolve() == Path(self.config.input).expanduser().resolve():
                raise UserError(f"--output {output} is an input of this command. Choose another name.")
            ours.append(self._prediction_writer(self.model, self.config.output))
        settings.update(kwargs, callbacks=ours)
        return self.trainer_class(**settings)

    def _prepare_run(self, settings: dict[str, Any]) -> list[lightning.Callback]:
        asked = settings["default_root_dir"]
        folder = run_folder.choose(asked, self._command, launch.leads())
        if launch.leads():
            self._cleanup.enter_context(run_folder.occupying(folder, new=not asked or not folder.exists()))
        settings["default_root_dir"] = str(folder)
        if settings["logger"] in (None, True):
            settings["logger"] = TensorBoardLogger(folder, name=run_folder.LOGS, version="", default_hp_metric=False)
        saving = [] if settings["enable_checkpointing"] is False else [self.config_init.checkpoints]
        if self._saves_lora():
            saving.append(self.config_init.lora)
        claim = functools.partial(run_folder.claim, folder, self._config_text(), self._checkpoint)
        return [StartOfRun(claim), *(make() for make in self._fit_callbacks), *saving]

    def _saves_lora(self) -> bool:
        """An option of its own rather than an entry of trainer.callbacks, which a second config would replace."""
        applies = "gpt-sovits" in getattr(self.model, "export_formats", ())
        if not applies and self.config.lora != self.parser.get_defaults().lora:
            raise UserError(
                f"The --lora options are for voice runs, and do not apply to a {type(self.model).__name__}."
            )
        return applies

    def _config_text(self) -> str:
        settings = yaml.safe_load(self.parser.dump(self.config, skip_none=False))
        # Left out, so that the file repeats the run in a new folder, and resumes it wherever it has been moved.
        del settings["ckpt_path"], settings["trainer"]["default_root_dir"]
        for key, instance in (("model", self.model), ("data", self.datamodule)):
            if instance is not None:
                settings[key]["class_path"] = class_path(type(instance))
                for name in getattr(instance, "source_options", ()):
                    if name in settings[key].get("init_args", {}):
                        settings[key]["init_args"][name] = instance.hparams[name]
        if plan := getattr(self.config_init.trainer.strategy, "plan_path", None):
            settings["trainer"]["strategy"]["init_args"]["plan"] = plan
        if not self._saves_lora():
            del settings["lora"]
        return yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)

    def run(self) -> None:
        with self._cleanup, quiet_lightning():
            if isinstance(self.model, Task) and ENTRY in self._saved:
                # Restored here already, so that setup neither downloads a backbone nor takes the classes from the data.
                self.model.refuse_conflicts(self._saved)
                self.model.restore(self._saved)
            self._saved = {}
            with watchdog.watching(self.trainer), plain_endings(self.trainer):
                self._call_trainer()

    def _call_trainer(self) -> None:
        arguments = {"model": self.model, "datamodule": self.datamodule, "ckpt_path": self._checkpoint}
        if self._verb == "fit":
            self.trainer.fit(**arguments, weights_only=True)
        elif self._verb == "predict":
            self.datamodule.predict_on(self.config.input)
            self.trainer.predict(**arguments, return_predictions=False, weights_only=True)
        else:
            self._show(getattr(self.trainer, self._verb)(**arguments, verbose=False, weights_only=True))

    def _show(self, results: list[dict[str, float]]) -> None:
        if self.trainer.is_global_zero:
            metrics = {name: value for result in results for name, value in result.items()}
            metrics |= getattr(self.model, "last_metrics", {})  # Lightning's copy has been through float32
            width = max(map(len, metrics), default=0)
            sys.stdout.write("".join(f"{name:{width}}  {value:.6g}\n" for name, value in metrics.items()))
            if self.config.output is not None:
                write_text(Path(self.config.output).expanduser(), json.dumps(metrics, indent=2) + "\n")


def _uses_cuda(accelerator: Any) -> bool:
    return accelerator in ("auto", "gpu", "cuda") and CUDAAccelerator.is_available()


def _describe(verb: str) -> str:
    return (
        f"{verb.capitalize()}. --config takes a recipe's name or a file, and may be repeated. For the model's and the "
        "data's options, try --model.help lit_tasks.ImageClassifier or --data.help datamodules.ImageFolderDataModule."
    )


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__
