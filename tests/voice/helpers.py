"""The original's outputs, and small voice runs."""

import json

import lightning
import numpy as np
import soundfile
import torch

import lit_tasks
from datamodules import VoiceDataModule
from datamodules.findings import Findings
from datamodules.voice.experiment import read_experiment
from lit_tasks.voice.adapters import is_tuned
from lit_tasks.voice.batches import collate
from lit_tasks.voice.networks.synthesizer import Synthesizer
from lit_tasks.voice.versions import SIZES, VERSIONS
from tests.helpers import REPOSITORY, differing, relative_error, write
from tests.reference.weights import stand_in

REFERENCE = REPOSITORY / "tests/reference/voice"
QUICK = {"val_draws": 1, "val_samples": 1, "sample_steps": 2}
FIT = ["fit", "--config", "voice-demo", "--data.repeat_small=false", "--data.batch_size=2"]
FIT += ["--model.base=demo", "--model.lr_decay=0.999875"]
FIT += [f"--model.{name}={value}" for name, value in QUICK.items()]


def arrays(name):
    with np.load(REFERENCE / f"{name}.npz") as file:
        found = dict(file)
    return {
        key: value
        if value.dtype.kind == "U"
        else torch.from_numpy(value.astype("f4") if value.dtype == "f2" else value)
        for key, value in found.items()
    }


def listing(name):
    return json.loads((REFERENCE / f"{name}.json").read_text(encoding="utf-8"))


def stand_in_base(wanted=lambda key: True):
    weights = {key: stand_in(key, shape) for key, shape in listing("model.keys").items() if wanted(key)}
    return weights | {"cfm.estimator.rotary_embed.inv_freq": 10_000 ** (-torch.arange(32) / 32)}


def full_network(version, weights):
    """Whatever `weights` lacks stays on the meta device."""
    with torch.device("meta"):
        network = Synthesizer(VERSIONS[version], SIZES["full"])
    assert not network.load_state_dict(weights, strict=False, assign=True).unexpected_keys
    return network.eval()


def webui_folder(root):
    """The reference's two clips, saved as the WebUI saves them: half precision, with a gradient, under any name."""
    audio, lines = arrays("audio"), []
    for folder in ("4-cnhubert", "5-wav32k"):
        (root / folder).mkdir(parents=True)
    for number, name in enumerate(("first.wav", "second.mp3")):
        soundfile.write(root / "5-wav32k" / name, audio[f"pcm_{number}"].numpy(), 32_000, format="WAV")
        torch.save(audio[f"ssl_{number}"].half().requires_grad_(), root / "4-cnhubert" / f"{name}.pt")
        lines.append(f"{name}\t{audio[f'phones_{number}']}\tNone\ttext\r\n")
    write(root / "2-name2text.txt", "".join(lines))
    return root


def reference_batch(root, version):
    items = read_experiment(root, VERSIONS[version], Findings())
    return collate([item.load() for item in reversed(items)], VERSIONS[version])


def outputs_of(network, names, call):
    """Return what `call` returns, and the first output of each named submodule."""
    seen = {}

    def keep(name):
        return lambda module, inputs, output: seen.update({name: seen.get(name, output)})

    hooks = [network.get_submodule(path).register_forward_hook(keep(name)) for name, path in names.items()]
    with torch.no_grad():
        result = call()
    for hook in hooks:
        hook.remove()
    return result, seen


def assert_matches(ours, reference, channels=1, tolerance=1e-4):
    for name, value in ours.items():
        thinned = value.movedim(channels, 0)[::8].movedim(0, channels) if name.endswith("_s") else value
        assert relative_error(thinned, reference[name]) < tolerance, name


class FrozenCheck(lightning.Callback):
    """Compares the network that trained with its base's file. A checkpoint could not differ: it leaves the base out."""

    def on_train_end(self, trainer, task):
        before, after = lit_tasks.load(task.hparams["base"]).network.state_dict(), task.network.state_dict()
        frozen = {key.replace(".base_layer", ""): value.cpu() for key, value in after.items() if not is_tuned(key)}
        assert frozen and not differing(frozen, {key: before[key] for key in frozen})
        print(f"All {len(frozen)} frozen tensors equal the base's.")


CHECK_FROZEN = f"--trainer.callbacks=[{__name__}.FrozenCheck]"


def voice(**options):
    torch.manual_seed(0)
    return lit_tasks.VoiceLoRA(**{"base": "demo", "size": "tiny", "lr": 5e-3} | QUICK | options)


def data(root, **options):
    return VoiceDataModule(root, **{"repeat_small": False} | options)


def built(root, **options):
    """A tiny network with adapters that do something, and a batch for it."""
    task = voice(**options)
    task.build()
    for name, parameter in task.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.05)
    return task, collate([item.load() for item in read_experiment(root, task.version, Findings())], task.version)
