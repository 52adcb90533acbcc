"""Compare a full-size LoRA step with GPT-SoVITS's own, on the CPU in float32.

    python -m benchmarks.voice_step --original GPT-SoVITS --clips ljspeech

`--original` is a checkout of RVC-Boss/GPT-SoVITS whose imports are installed, with ffmpeg on the PATH. Each side runs
in a process of its own, on the same stand-in base and the same experiment folders, with dropout on.
"""

import argparse
import json
import os
import random
import resource
import statistics
import subprocess
import sys
import tempfile
import time
import wave
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

# Seconds of each clip in a batch of two.
CASES = {"warm-up": (0.7, 0.7), "equal": (5.0, 5.0), "mixed": (5.7, 1.9)}
SHORTCUT_SHARE = 0.3
VERSION = "v3"


def write_inputs(work: Path, clips: Path) -> None:
    from lit_tasks.media.audio import read_audio
    from lit_tasks.voice.encoder import stored_pcm
    from tests.voice.helpers import stand_in_base

    torch.save({"weight": {key: value.half() for key, value in stand_in_base().items()}}, work / "s2Gv3.pth")
    recordings = [read_audio(clips / f"LJ001-000{number}.flac", 32_000) for number in (1, 3)]
    for case, lengths in CASES.items():
        lines = []
        for folder in ("4-cnhubert", "5-wav32k"):
            (work / case / folder).mkdir(parents=True)
        for number, (samples, seconds) in enumerate(zip(recordings, lengths, strict=True)):
            pcm = stored_pcm(samples[: int(seconds * 32_000)])
            with wave.open(str(work / case / f"5-wav32k/{number}.wav"), "wb") as file:
                file.setparams((1, 2, 32_000, len(pcm), "NONE", ""))
                file.writeframes(pcm.tobytes())
            torch.save(torch.randn(1, 768, len(pcm) // 640 - 1), work / case / f"4-cnhubert/{number}.wav.pt")
            lines.append(f"{number}.wav\t{' '.join(['T', 'AH0'] * int(6 * seconds))}\tNone\ttext\n")
        (work / case / "2-name2text.txt").write_text("".join(lines), encoding="utf-8")


def steps_in_order(repeats: int) -> list[tuple[str, int]]:
    """Return each step's case, and 1 if it takes the shortcut branch. Repeats lie apart, to even out other load."""
    return [("warm-up", 0), *[(case, shortcut) for case in ("equal", "mixed") for shortcut in (0, 1)] * repeats]


def median_seconds(call: Callable[[], Any]) -> float:
    times = []
    for _ in range(11):
        started = time.perf_counter()
        call()
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def measure_ours(work: Path, repeats: int) -> dict[str, Any]:
    import lightning

    from datamodules.findings import Findings
    from datamodules.voice.experiment import read_experiment
    from lit_tasks import VoiceLoRA
    from lit_tasks.voice import flow
    from lit_tasks.voice.batches import collate
    from lit_tasks.voice.versions import VERSIONS

    class Clock(lightning.Callback):
        def on_train_batch_start(self, trainer: lightning.Trainer, *_: Any) -> None:
            self.case, flow.SHORTCUT_SHARE = order[trainer.global_step]
            self.started = time.perf_counter()

        def on_train_batch_end(self, *_: Any) -> None:
            results[self.case].append(time.perf_counter() - self.started)

    results: dict[str, Any] = {case: [] for case in CASES}
    task, order = VoiceLoRA(VERSION, work / "s2Gv3.pth", val_samples=0), steps_in_order(repeats)
    task.build()
    clips = {case: read_experiment(work / case, task.version, Findings()) for case in CASES}
    batches: Any = [collate([item.load() for item in clips[case]], task.version) for case, _ in order]
    quiet: Any = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, limit_val_batches=0, callbacks=[Clock()], **quiet)
    trainer.fit(task, torch.utils.data.DataLoader(batches, batch_size=None))
    trainer.save_checkpoint(work / "ours.ckpt", weights_only=False)
    for name, version in VERSIONS.items():
        item = read_experiment(work / "equal", version, Findings())[0]
        # Collated too, because the cache's file is mapped and not read until then.
        results[f"item {name}"] = median_seconds(partial(lambda one, kind: collate([one.load()], kind), item, version))
    return results | {"checkpoint": (work / "ours.ckpt").stat().st_size}


def measure_original(work: Path, repeats: int, checkout: Path) -> dict[str, Any]:
    sys.path[:0] = [str(checkout), str(checkout / "GPT_SoVITS")]
    import peft
    import utils
    from module import commons, data_utils, models

    settings = utils.get_hparams_from_file(checkout / "GPT_SoVITS/configs/s2.json")
    network = models.SynthesizerTrnV3(1025, 32, version=VERSION, **settings.model)
    network.load_state_dict(torch.load(work / "s2Gv3.pth", weights_only=True)["weight"])
    lora = peft.LoraConfig(target_modules=["to_q", "to_k", "to_v", "to_out.0"], r=32, lora_alpha=32)
    network.cfm = peft.get_peft_model(network.cfm, lora)
    optimizer = torch.optim.AdamW(
        [each for each in network.parameters() if each.requires_grad], 1e-4, (0.8, 0.99), 1e-9
    )

    def dataset(case: str, version: str) -> Any:
        settings.data.exp_dir = str(work / case)
        return getattr(data_utils, f"TextAudioSpeakerLoader{version.upper()}")(settings.data)

    results: dict[str, Any] = {case: [] for case in CASES}
    for case, shortcut in steps_in_order(repeats):
        clips = dataset(case, VERSION)
        names = [name for name, _ in clips.audiopaths_sid_text]
        batch = data_utils.TextAudioSpeakerCollateV3()([clips[names.index(name)] for name in ("0.wav", "1.wav")])
        assert batch[2].any(), "the original could not read the clips; is ffmpeg on the PATH?"
        random.seed(shortcut)  # its coin then shows 0.84 for the flow branch, or 0.13 for the shortcut
        started = time.perf_counter()
        loss = network.train()(*batch, use_grad_ckpt=False)
        optimizer.zero_grad()
        loss.backward()
        commons.clip_grad_value_(network.parameters(), None)
        optimizer.step()
        results[case].append(time.perf_counter() - started)
    utils.save_checkpoint(network, optimizer, 1e-4, 1, str(work / "G_1.pth"))
    for version in ("v3", "v4"):
        results[f"item {version}"] = median_seconds(partial(dataset("equal", version).__getitem__, 0))
    return results | {"checkpoint": (work / "G_1.pth").stat().st_size}


def figures(results: dict[str, Any]) -> dict[str, float]:
    rows: dict[str, float] = {}
    for case in ("equal", "mixed"):
        plain, shortcut = min(results[case][::2]), min(results[case][1::2])
        rows |= {f"{case} lengths, flow step (s)": plain, f"{case} lengths, shortcut step (s)": shortcut}
        rows[f"{case} lengths, mean step (s)"] = (1 - SHORTCUT_SHARE) * plain + SHORTCUT_SHARE * shortcut
    rows |= {f"loading an item, {version} (ms)": 1000 * results[f"item {version}"] for version in ("v3", "v4")}
    return rows | {"peak memory (MB)": results["memory"] / 1e6, "resume checkpoint (MB)": results["checkpoint"] / 1e6}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--original", type=Path, required=True)
    parser.add_argument("--clips", type=Path, required=True, help="a folder with LJ001-0001.flac and LJ001-0003.flac")
    parser.add_argument("--repeats", type=int, default=2, help="the fastest of so many steps counts")
    parser.add_argument("--part", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.part:
        part, work = args.part[0], Path(args.part[1])
        if part == "inputs":
            write_inputs(work, args.clips)
            return
        if part == "ours":
            results = measure_ours(work, args.repeats)
        else:
            results = measure_original(work, args.repeats, args.original.absolute())
        unit = 1 if sys.platform == "darwin" else 1024
        results["memory"] = unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        (work / f"{part}.json").write_text(json.dumps(results), encoding="utf-8")
        return
    with tempfile.TemporaryDirectory() as folder:
        # Even the inputs are made elsewhere, since a child starts with its parent's peak memory.
        for part in ("inputs", "original", "ours"):
            command = [sys.executable, "-m", __spec__.name, *sys.argv[1:], "--part", part, folder]
            subprocess.run(command, check=True, stdout=sys.stderr, env=os.environ | {"LIT_TASKS_CACHE": folder})
        theirs, ours = (figures(json.loads(Path(folder, f"{part}.json").read_bytes())) for part in ("original", "ours"))
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads")
    print(f"{'':36}{'original':>10}{'ours':>10}{'ratio':>8}")
    for name in ours:
        print(f"{name:36}{theirs[name]:10.2f}{ours[name]:10.2f}{theirs[name] / ours[name]:8.2f}")


if __name__ == "__main__":
    main()
