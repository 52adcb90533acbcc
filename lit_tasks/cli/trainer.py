"""`fit`, `validate`, `test` and `predict`, on Lightning's own parser and Trainer."""

import contextlib
import functools
import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import lightning
import yaml
from jsonargparse import ArgumentError
from lightning.pytorch.callbacks import ProgressBar as AnyProgressBar
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.strategies import ModelParallelStrategy
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from lit_tasks.checkpoint import (
    ENTRY,
    class_path,
    constructor_options,
    declared,
    refuse_conflicts,
    restore,
)
from lit_tasks.cli import hardware, launch, run_folder, watchdog
from lit_tasks.cli.arguments import CommandLine
from lit_tasks.cli.errors import plain_endings, quiet_lightning, reword
from lit_tasks.cli.own_module import PredictionWriter
from lit_tasks.cli.progress import ProgressBar, StartOfRun, TimeLimit
from lit_tasks.cli.saved import arguments_for, open_checkpoint
from lit_tasks.cli.verbs import TRUST_HELP, describe
from lit_tasks.console import say
from lit_tasks.errors import UserError, check_range
from lit_tasks.files import LOGS, check_outputs, output_path, spare_inputs, write_text
from lit_tasks.options import is_ours, is_plain
from lit_tasks.strategies.fsdp import FSDP2Strategy
from lit_tasks.task import Task
from lit_tasks.training import private

CONFIG_VERSION = 1
_TRAINER_DEFAULTS = {"num_sanity_val_steps": 0, "enable_model_summary": False, "log_every_n_steps": 10}


class TaskCLI(LightningCLI):
    """Parses one verb and builds its objects. The callbacks are passed in, since this package cannot import them."""

    def __init__(self, command: CommandLine, callbacks: ModuleType) -> None:
        self._command, self._verb, self._callbacks = command, command.verb, callbacks
        exported = (getattr(callbacks, name) for name in callbacks.__all__)
        # These have options of their own, since a second config would replace an entry of trainer.callbacks.
        self._groups = {kind.option_group: kind for kind in exported if hasattr(kind, "option_group")}
        self._groups = dict(sorted(self._groups.items()))
        with contextlib.ExitStack() as self._cleanup, quiet_lightning():
            self._saved, self._checkpoint = open_checkpoint(command.checkpoint, self._cleanup)
            super().__init__(
                args=arguments_for(command, self._saved, self._cleanup),
                run=False,
                save_config_callback=None,
                seed_everything_default=0,
                auto_configure_optimizers=False,
                load_from_checkpoint_support=False,
                trainer_defaults=_TRAINER_DEFAULTS,
                parser_kwargs={
                    "prog": f"lightning {self._verb}",
                    "exit_on_error": False,
                    "allow_abbrev": False,
                    "description": describe(self._verb),
                },
            )
            self._cleanup = self._cleanup.pop_all()

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_argument("--config_version", type=int, default=CONFIG_VERSION, help="The format of a saved config.")
        parser.add_argument("--ckpt_path", type=str | None, help="The checkpoint to resume, score or predict with.")
        parser.add_argument("--trust_code", action="store_true", help=f"{TRUST_HELP.capitalize()}.")
        for name, kind in self._groups.items():
            parser.add_class_arguments(kind, name)
        if self._verb == "predict":
            parser.add_argument("--input", type=str | None, help="A file, a folder, or a table of files.")
            parser.add_argument("--output", type=str | None, help="A CSV file, or a folder if each result is a file.")
        elif self._verb != "fit":
            parser.add_argument("--output", type=str | None, help="Also write the metrics to this JSON file.")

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
        if ENTRY not in self._saved:
            self._take_saved_options()
        if self.config.config_version > CONFIG_VERSION:
            raise UserError(f"The config has version {self.config.config_version}. Upgrade lit-tasks to read it.")

    def _take_saved_options(self) -> None:
        """The user's own module gets the options that it was trained with, as from `load_from_checkpoint`."""
        given, taken = self._command.options_of("model"), self.config.model.get("init_args") or {}
        for name, value in constructor_options(self._saved).items():
            if (
                name not in given
                and name in taken
                and is_plain(value)
                and type(taken[name]) in (type(value), type(None))
            ):
                taken[name] = value

    def instantiate_classes(self) -> None:
        try:
            super().instantiate_classes()
        except (ValueError, TypeError, MisconfigurationException) as error:
            cause = next((each for each in _causes(error) if isinstance(each, UserError)), error)
            raise UserError(str(cause)) from error

    def instantiate_trainer(self, **kwargs: Any) -> lightning.Trainer:
        settings = dict(self.config_init.trainer)
        launch.follow_launcher(settings)
        if settings["strategy"] == "fsdp":
            settings["strategy"] = FSDP2Strategy() if isinstance(self.model, Task) else ModelParallelStrategy()
        if settings["barebones"]:
            settings |= {name: None for name, value in _TRAINER_DEFAULTS.items() if settings[name] == value}
            unset = [
                name for name in ("logger", "enable_progress_bar", "enable_checkpointing") if settings[name] is None
            ]
            settings |= dict.fromkeys(unset, False)
            if self._verb == "fit":
                say("Warning: --trainer.barebones writes no checkpoint and no log.")
        given = settings["callbacks"] or []
        ours: list[lightning.Callback] = list(given) if isinstance(given, list) else [given]
        if not any(isinstance(callback, self._callbacks.Preemption) for callback in ours):
            ours.append(self._callbacks.Preemption())
        if settings["enable_progress_bar"] is not False and not any(isinstance(c, AnyProgressBar) for c in ours):
            ours.append(ProgressBar())
        if settings["max_time"] is not None:
            ours.append(TimeLimit(settings["max_time"]))
            settings["max_time"] = None
        ours += hardware.choose(settings, self.model, self._verb == "fit")
        if self._verb == "fit" and not settings["fast_dev_run"]:
            ours += self._prepare_run(settings)
        else:
            settings["logger"] = False if settings["logger"] is None else settings["logger"]
        if self._verb == "test" and isinstance(self.model, Task) and not settings["fast_dev_run"]:
            run = run_folder.run_of(self._command.checkpoint)
            settings["default_root_dir"] = settings["default_root_dir"] or (run and str(run))
            ours.append(self._callbacks.RunReport())
        if self._verb == "predict":
            ours.append(self._prepare_prediction())
        elif self.config.get("output") is not None:
            self._check_output(rb".*")
        settings.update(kwargs, callbacks=ours)
        return self.trainer_class(**settings)

    def _prepare_run(self, settings: dict[str, Any]) -> list[lightning.Callback]:
        asked = settings["default_root_dir"]
        folder = run_folder.choose(asked, self._command, launch.leads())
        if launch.leads():
            self._cleanup.enter_context(run_folder.occupying(folder, new=not asked or not folder.exists()))
        settings["default_root_dir"] = str(folder)
        if settings["logger"] in (None, True):
            settings["logger"] = TensorBoardLogger(str(folder), name=LOGS, version="", default_hp_metric=False)
        for name in self._unused_groups():
            if self.config[name] != self.parser.get_defaults()[name]:
                raise UserError(f"The --{name} options do not apply to a {type(self.model).__name__}.")
        kinds = [
            kind
            for kind in self._fit_callbacks()
            if kind is not self._callbacks.RunCheckpoints or settings["enable_checkpointing"] is not False
        ]
        made = [self.config_init[kind.option_group] if kind in self._groups.values() else kind() for kind in kinds]
        return [StartOfRun(functools.partial(run_folder.claim, folder, self._config_text(), self._checkpoint)), *made]

    def _fit_callbacks(self) -> list[Any]:
        own = map(declared, getattr(self.model, "fit_callbacks", ()))
        return [self._callbacks.RunReport, *own, self._callbacks.RunCheckpoints]

    def _unused_groups(self) -> list[str]:
        return [name for name, kind in self._groups.items() if kind not in self._fit_callbacks()]

    def _prepare_prediction(self) -> lightning.Callback:
        writer = declared(getattr(self.model, "prediction_writer", None))
        if hasattr(self.datamodule, "predict_on"):
            if self.config.input is None:
                raise UserError("`lightning predict` needs --input.")
            self.datamodule.predict_on(self.config.input)
        else:
            writer = None if is_ours(writer) else writer  # ours name each result by its file
            if self.config.input is not None:
                say("Warning: --input is not read, since the data has no `predict_on`. `predict_dataloader` decides.")
        if self.config.output and not is_ours(writer):
            spare_inputs(output_path(self.config.output), [self.config.input, *self._inputs()])
        return (writer or PredictionWriter)(*filter(None, [self.config.output]))

    def _inputs(self) -> list[Any]:
        owners = filter(None, (self.model, self.datamodule))
        named = [owner.hparams.get(name) for owner in owners for name in getattr(owner, "source_options", ())]
        return [self._checkpoint, *named]

    def _check_output(self, first_name: bytes) -> Path:
        """Only the metrics of an earlier call are replaced: they are known by their layout and their first name."""
        earlier = re.compile(rb'\{\n(?=  "%b")(  ".*": [-+.\w]+,?\n)+\}\n' % first_name)
        check_outputs(path := output_path(self.config.output), [path], self._inputs(), earlier.fullmatch)
        return path

    def _config_text(self) -> str:
        settings = yaml.safe_load(self.parser.dump(self.config, skip_none=False))
        # Left out, so that the file repeats the run in a new folder, and resumes it wherever it has been moved.
        del settings["ckpt_path"], settings["trust_code"], settings["trainer"]["default_root_dir"]
        for key, instance in (("model", self.model), ("data", self.datamodule)):
            if instance is not None:
                settings[key]["class_path"] = class_path(type(instance))
                for name in getattr(instance, "source_options", ()):
                    if name in settings[key].get("init_args", {}):
                        settings[key]["init_args"][name] = instance.hparams[name]
        if plan := getattr(self.config_init.trainer.strategy, "plan_path", None):
            settings["trainer"]["strategy"]["init_args"]["plan"] = plan
        for name in self._unused_groups():
            del settings[name]
        return yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)

    def run(self) -> None:
        with self._cleanup, quiet_lightning():
            if isinstance(self.model, Task) and ENTRY in self._saved:
                # Restored here already, so that setup neither downloads a backbone nor takes the classes from the data.
                refuse_conflicts(self.model, self._saved)
                restore(self.model, self._saved)
            self._saved = {}
            private.use_gloo_without_nccl(self.trainer, self._cleanup)
            with launch.ranks_start_as_the_command(), watchdog.watching(self.trainer), plain_endings(self.trainer):
                self._call_trainer()

    def _call_trainer(self) -> None:
        arguments = {
            "model": self.model,
            "datamodule": self.datamodule,
            "ckpt_path": self._checkpoint and str(self._checkpoint),
        }
        if self._verb == "fit":
            self.trainer.fit(**arguments, weights_only=True)
        elif self._verb == "predict":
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
                first = json.dumps(next(iter(metrics), ""))[1:-1].encode()
                write_text(
                    self._check_output(rb"(val/.*|test/.*|%b)" % re.escape(first)), json.dumps(metrics, indent=2) + "\n"
                )


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__
