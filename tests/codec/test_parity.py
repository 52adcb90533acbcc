"""At full size, against what AcademiCodec computes. tests/reference/codec/README.md has the tolerances."""

from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from lit_tasks.checkpoint import task_from
from lit_tasks.codec.formats import names
from lit_tasks.codec.losses import adversarial_terms, member_terms
from lit_tasks.codec.networks.quantizer import kmeans
from tests.codec.parts import FOLDER, convert, stand_in, stored
from tests.helpers import relative_error

VALUES, GRADIENTS = 1e-4, 2e-3
FAMILIES = ("stft_disc", "mpd", "msd")
TRAINING = dict(np.load(FOLDER / "training.npz"))
AUDIO = torch.from_numpy(TRAINING["audio"])


def imported(recipe, **options):
    checkpoint = convert(stand_in(recipe), Path("best_0.pth"), 16000 if "16k" in recipe else 24000)
    checkpoint["hyper_parameters"] |= options
    return task_from(checkpoint)


def for_training(losses):
    codec = imported("soundstream_24k_240d", losses=losses).train()
    for family in FAMILIES:
        state = {names.own_name(key): value for key, value in stand_in(family).items() if "window" not in key}
        codec.discriminators[family].load_state_dict(state)
    return codec


def edges(output):
    rows = output[0, :8].flatten(1)
    return rows if rows.shape[1] <= 24 else torch.cat([rows[:, :12], rows[:, -12:]], 1)


def close(ours, name, tolerance=VALUES, reference=TRAINING):
    assert relative_error(ours, reference[name]) <= tolerance, name


@pytest.mark.parametrize("recipe", sorted(path.stem for path in FOLDER.glob("*_*d.npz")))
def test_codes_and_activations(recipe):
    codec, reference = imported(recipe), np.load(FOLDER / f"{recipe}.npz")
    generator, outputs = codec.generator, {}
    assert list(names.academicodec_names(generator).values()) == list(stored(f"{recipe}.keys"))
    assert [generator.shape.codebooks_at(bandwidth) for bandwidth in reference["bandwidths"]] == list(reference["n_q"])
    for part in ("encoder", "decoder"):
        for place, layer in enumerate(getattr(generator, part)):
            layer.register_forward_hook(lambda _, __, out, key=f"{part}.model.{place}": outputs.update({key: out}))
    for case in {key.partition("/")[0] for key in reference if "/" in key}:
        audio = torch.from_numpy(reference[f"{case}/audio"])
        codes = codec.encode(audio)
        assert np.array_equal(codes.transpose(0, 1), reference[f"{case}/codes"])
        close(codec.decode(codes), f"{case}/reconstruction", reference=reference)
        if case == "even":
            close(generator.quantizer.decode(codes), "even/quantized", reference=reference)
            close(codec.decode(codes[:, :1]), "even/reconstruction_1_codebook", reference=reference)
        with torch.no_grad():
            close(generator.encoder(audio), f"{case}/latents", reference=reference)
            generator.decoder(generator.quantizer.decode(codes))
        for layer in (key.split("/")[1] for key in reference if key.startswith(case) and key.endswith("/edges")):
            assert list(outputs[layer].shape) == list(reference[f"{case}/{layer}/shape"])
            close(edges(outputs[layer]), f"{case}/{layer}/edges", reference=reference)
            close(outputs[layer].square().mean().sqrt(), f"{case}/{layer}/rms", reference=reference)


def test_a_training_pass_and_its_codebook_update():
    codec = for_training("encodec")
    generator, quantizer = codec.generator, codec.generator.quantizer
    assert np.array_equal(codec.encode(AUDIO).transpose(0, 1), TRAINING["codes"])
    close(generator(AUDIO, 7)[1], "7.5kbps/commit")
    quantizer.forget_passes()
    made, commit = generator(AUDIO, 15)
    close(made, "reconstruction"), close(commit, "loss/commit")
    gradients = torch.autograd.grad(commit, list(generator.encoder.parameters()))
    close(torch.nn.utils.get_total_norm(gradients), "loss/commit_grad_norm_encoder", GRADIENTS)
    quantizer.update(revive_below=0)
    close(torch.stack([codebook.cluster_size for codebook in quantizer.codebooks]), "ema/cluster_size")
    for name in ("embed", "embed_avg"):
        rows = torch.stack([getattr(codebook, name) for codebook in quantizer.codebooks])
        close(rows.norm(dim=2), f"ema/{name}_row_norm"), close(rows[..., :2], f"ema/{name}_first_columns")

    close(F.mse_loss(made, AUDIO), "loss/waveform_mse")
    linear, logarithmic = map(torch.stack, zip(*codec.objective.mel.terms(AUDIO, made), strict=True))
    close(linear, "loss/mel_l1"), close(logarithmic, "loss/mel_log")
    for place, window in ((0, 64), (4, 1024)):
        close(codec.objective.mel.mels[place](AUDIO)[0, :16].T, f"mel/{window}")

    for family in FAMILIES:
        terms = []
        for place, member in enumerate(codec.discriminators[family]):
            with torch.no_grad():
                verdicts = {"real": member(AUDIO), "fake": member(made)}
            for side, (logits, features) in verdicts.items():
                close(logits if family == "stft_disc" else logits.flatten(1), f"{family}/{place}/logits_{side}")
                close(torch.stack([f.square().mean().sqrt() for f in features]), f"{family}/{place}/feature_rms_{side}")
            for layer, feature in enumerate(verdicts["real"].features):
                assert list(feature.shape) == list(TRAINING[f"{family}/{place}/feature{layer}/shape"])
                close(edges(feature), f"{family}/{place}/feature{layer}/edges")
            terms.append(member_terms(*verdicts.values()))
        for name in terms[0]:
            close(torch.stack([each[name] for each in terms]).mean(), f"loss/{family}/{name}")


@pytest.mark.parametrize("losses", ["soundstream", "encodec"])
def test_totals_and_gradients(losses):
    codec = for_training(losses)
    generator = codec.generator
    for phase, step in (("warmup", 499), ("adversarial", 500)):
        codec.zero_grad()
        made, commit = generator(AUDIO, 15)
        made.retain_grad()
        figures, proxy = codec.objective(codec.discriminators, AUDIO, made, commit, step, torch.ones(()))
        proxy.backward()
        close(figures["loss"], f"{losses}/{phase}/generator_total")
        networks = {"encoder": generator.encoder, "decoder": generator.decoder, "generator": generator}
        for name, network in (networks | dict(codec.discriminators)).items():
            for kind, reduce in (("grad_norm", torch.norm), ("grad_norm_per_parameter", torch.clone)):
                if (key := f"{losses}/{phase}/{kind}/{name}") in TRAINING:
                    close(reduce(torch.stack([p.grad.norm() for p in network.parameters()])), key, GRADIENTS)
        assert all((p.grad is None) == (phase == "warmup") for p in codec.discriminators.parameters())
    close(figures["discriminator_loss"], f"{losses}/adversarial/discriminator_total")
    for name in ("reconstruction_loss", "adversarial_loss", "feature_loss"):
        close(figures[name], f"{losses}/{name}")
    if losses == "soundstream":
        close(made.grad, "soundstream/adversarial/grad_reconstruction", GRADIENTS)
        # In float32, rounding can put one of millions of activations on the other side of its kink.
        made = torch.from_numpy(TRAINING["reconstruction"]).requires_grad_()
        terms = adversarial_terms(codec.discriminators.double(), AUDIO.double(), made.double(), learning=False)
        for name, term in (
            ("reconstruction", codec.objective.reconstruction(AUDIO, made)),
            ("adversarial", terms["adversarial"]),
            ("feature", terms["feature"] + terms["logit_mse"]),
        ):
            (gradient,) = torch.autograd.grad(term, made, retain_graph=True)
            close(gradient, f"soundstream/grad_wrt_reconstruction/{name}_loss", GRADIENTS)


def test_parameters_are_in_the_order_of_the_optimizers_state():
    codec, layout = imported("soundstream_24k_240d"), stored("optimizer_layout")
    renaming = names.academicodec_names(codec.generator)
    assert [renaming[key] for key, _ in codec.generator.named_parameters()] == layout["generator"]
    own = (key.split(".", 1) for key, _ in codec.discriminators.named_parameters())
    assert [f"{family}.{names.academicodec_discriminator_name(key)}" for family, key in own] == layout["discriminators"]


def test_kmeans():
    reference = np.load(FOLDER / "kmeans.npz")
    vectors = torch.from_numpy(reference["samples"])
    close(kmeans(vectors, vectors[:16], 50), "centres", reference=reference)
