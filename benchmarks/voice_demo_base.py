"""Train the base of voice-demo again: the tiny network from nothing, on another generated singer's vowels.

A checkpoint holds the hash of its base, so new weights need a new name beside the released ones.
"""

import argparse
from pathlib import Path

import safetensors.torch

import cli
import lit_tasks
from datamodules import prepare_voice
from datamodules.voice.demo import write_clips, write_filter_bank
from lit_tasks.files import write_bytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a new folder, for the clips, the run and demo-singer.safetensors")
    folder = parser.parse_args().folder
    clips = write_clips(folder / "clips", 200, seed=1, formant_scale=1.06)
    experiment = prepare_voice(clips, folder / "singer", write_filter_bank(folder / "encoder"), device="cpu")
    options = ["--model.size=tiny", "--model.mode=all", "--model.lr=0.005", "--model.lr_decay=0.85"]
    options += ["--data.batch_frames=600", "--data.val_fraction=0.02", f"--data.root={experiment}"]
    options += ["--trainer.max_epochs=12", "--trainer.check_val_every_n_epoch=12", "--lora.every_n_epochs=12"]
    if status := cli.main(["fit", "--config=voice-small", *options, f"--trainer.default_root_dir={folder / 'run'}"]):
        raise SystemExit(status)
    weights = lit_tasks.load(folder / "run/checkpoints/last.ckpt").network.state_dict()
    halved = {key: value.cpu().half().contiguous() for key, value in weights.items()}
    write_bytes(folder / "demo-singer.safetensors", safetensors.torch.save(halved))


if __name__ == "__main__":
    main()
