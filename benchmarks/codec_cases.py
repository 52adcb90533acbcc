"""The codec's cases. Each side imports what it needs, since imports count towards its peak memory."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.harness import Case, CaseError, Clock

_RATE = 24000
# With one bandwidth, both sides run the same 15 codebooks at every step.
_TRAINED: dict[str, Any] = {"ratios": [6, 5, 4, 2], "bandwidths": [15]}
_ENCODEC_24KHZ: dict[str, Any] = {"latent_size": 128, "causal": True, "padding": "reflect", "bandwidths": [24]}
_CODED_SECONDS, _CODED_KBPS = 10, 12.0
FILE_RATE = 44100


def cases() -> Iterator[Case]:
    for name, adversarial, target in (("codec-step", True, 3.0), ("codec-warmup-step", False, 4.5)):
        ours, theirs = (partial(side, adversarial) for side in (_our_steps, _baseline_steps))
        prepare = partial(_write_weights, _TRAINED)
        peer = "AcademiCodec's procedure, rewritten"
        yield Case(name, peer, ours, theirs, target, prepare, rounds=9, warm_up=2, counts_flops=True)
    yield Case(
        "codec-inference",
        "encodec",
        _our_coding,
        _encodec_coding,
        target=2.0,
        prepare=partial(_write_weights, _ENCODEC_24KHZ),
        packages=["encodec"],
        rounds=9,
        counts_flops=True,
    )
    for verb in ("encode", "decode"):
        hour, tenth = (partial(_code_a_file, verb, minutes) for minutes in (60, 6))
        once: dict[str, Any] = {"rounds": 1, "warm_up": 0, "by_memory": True, "on_request": True}
        yield Case(
            f"codec-{verb}-hour", "the same on six minutes", hour, tenth, None, partial(_write_files, verb), **once
        )


def _write_weights(shape: dict[str, Any], folder: Path) -> None:
    import torch

    from lit_tasks import Codec

    torch.manual_seed(0)
    codec = Codec(**shape, init="pytorch")
    generator: Any = codec.generator
    generator.set_unit_gains()  # or the latents barely vary, and rounding decides the codes
    with torch.no_grad():
        latents = generator.encoder(torch.randn(1, 1, _RATE) / 10)
        for book in generator.quantizer.codebooks:
            book.embed.normal_(0, float(latents.std()) / 4)
            book.inited.fill_(1)
            book.assume_even_use(2 * latents.shape[-1])
    torch.save(
        {"generator": generator.state_dict(), "families": codec.discriminators.state_dict()}, folder / "codec.pt"
    )


def _load_weights(clock: Clock, **parts: Any) -> None:
    import torch

    saved = torch.load(clock.folder / "codec.pt", weights_only=True)
    for name, part in parts.items():
        part.to(clock.device).load_state_dict(saved[name])


def _noise(*shape: int) -> Any:
    import torch

    return torch.randn(shape, generator=torch.Generator().manual_seed(1)) / 10


def _batches(clock: Clock) -> Any:
    return _noise(clock.turns, 2 if clock.device == "cpu" else 16, 1, _RATE)


def _our_steps(adversarial: bool, clock: Clock) -> None:
    import yaml

    from benchmarks.training import fit_in_turns
    from lit_tasks import Codec, recipes
    from lit_tasks.cli.hardware import CudaTuning
    from lit_tasks.device import cuda_precision

    def keep_first(objective: Any, inputs: Any, losses: Any) -> None:
        if not clock.results and clock.device == "cpu":  # a GPU's reduced precision picks other codes
            clock.results.update({name: figure.item() for name, figure in losses.metrics.items()})

    options = yaml.safe_load(recipes.text("soundstream-24k-240d"))["model"]["init_args"]
    codec = Codec(**options | _TRAINED | {"discriminator_start": 1 if adversarial else 500})
    _load_weights(clock, generator=codec.generator, families=codec.discriminators)
    codec.objective.register_forward_hook(keep_first)
    if clock.device == "cuda":
        fit_in_turns(codec, _batches(clock), clock, [CudaTuning(benchmark=True)], precision=cuda_precision(codec))
    else:
        fit_in_turns(codec, _batches(clock), clock)


def _baseline_steps(adversarial: bool, clock: Clock) -> None:
    import torch

    from benchmarks.codec_baseline import Baseline
    from lit_tasks.codec.networks.architecture import Architecture
    from lit_tasks.codec.networks.discriminators import DiscriminatorConfig, make_discriminators
    from lit_tasks.codec.networks.seanet import SEANet

    torch.backends.cudnn.benchmark = True
    generator, families = SEANet(Architecture(**_TRAINED)), make_discriminators(DiscriminatorConfig())
    _load_weights(clock, generator=generator, families=families)
    baseline, batches = Baseline(generator, families), _batches(clock).to(clock.device)
    for turn in clock:
        losses = baseline.step(batches[turn], adversarial)
        if turn == 0:
            clock.results.update(losses)


def _time_coding(code: Any, clock: Clock) -> None:
    import torch

    audio = _noise(1, 1, _CODED_SECONDS * _RATE).to(clock.device)
    with torch.no_grad():
        for _ in clock:
            heard = code(audio)
    if clock.device == "cpu":
        clock.results.update(level=heard.std().item(), distance=(heard - audio).norm().item())


def _our_coding(clock: Clock) -> None:
    from lit_tasks import Codec

    codec = Codec(**_ENCODEC_24KHZ).eval()
    _load_weights(clock, generator=codec.generator)
    _time_coding(lambda audio: codec.decode(codec.encode(audio, _CODED_KBPS)), clock)


def _encodec_coding(clock: Clock) -> None:
    from encodec import EncodecModel

    from lit_tasks.codec.formats.names import academicodec_names
    from lit_tasks.codec.networks.architecture import Architecture
    from lit_tasks.codec.networks.seanet import SEANet

    generator, model = SEANet(Architecture(**_ENCODEC_24KHZ)), EncodecModel.encodec_model_24khz(pretrained=False)
    _load_weights(clock, generator=generator)
    names = academicodec_names(generator)  # which are encodec's too
    model.to(clock.device).load_state_dict({names[key]: value for key, value in generator.state_dict().items()})
    del generator
    model.set_target_bandwidth(_CODED_KBPS)
    _time_coding(lambda audio: model.decode(model.encode(audio)), clock)


def _command(*arguments: object) -> None:
    import cli

    if cli.main(list(map(str, arguments))):
        raise CaseError(f"`lightning {arguments[0]}` failed.")


def fit_small_codec(folder: Path) -> None:
    """A small codec is the stricter test, since its network hides less of any other cost."""
    data = ["--data.demo", True, "--data.batch_size", 2, "--data.val_segments", 1]
    _command(
        "fit", "--config", "codec-small", *data, "--trainer.max_steps", 1, "--trainer.default_root_dir", folder / "run"
    )


def code_file(verb: str, source: str, target: str, folder: Path, device: str) -> None:
    model = ["--ckpt_path", folder / "run/checkpoints/best.ckpt", "--device", device]
    _command(verb, *model, "--input", folder / source, "--output", folder / target)


def write_noise(path: Path, seconds: int, channels: int = 1) -> None:
    import numpy as np
    import soundfile

    random = np.random.default_rng(0)
    with soundfile.SoundFile(path, "w", FILE_RATE, channels) as file:
        for _ in range(seconds):
            file.write(random.normal(0, 0.1, (FILE_RATE, channels)))


def _write_files(verb: str, folder: Path) -> None:
    fit_small_codec(folder)
    for minutes in (60, 6):
        write_noise(folder / f"{minutes}.wav", minutes * 60, channels=2)
        if verb == "decode":
            _code("encode", minutes, folder, "cpu")


def _code(verb: str, minutes: int, folder: Path, device: str) -> None:
    names = (f"{minutes}.wav", f"{minutes}.ltc") if verb == "encode" else (f"{minutes}.ltc", f"{minutes}-heard.wav")
    code_file(verb, *names, folder, device)


def _code_a_file(verb: str, minutes: int, clock: Clock) -> None:
    for _ in clock:
        _code(verb, minutes, clock.folder, clock.device)
