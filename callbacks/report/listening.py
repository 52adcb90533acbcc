"""The report's section of audio players and spectrograms."""

import base64
import io
from typing import Any

from PIL import Image
from torch import Tensor

from callbacks.report.page import Html, paragraph, picture, section, tag
from lit_tasks.media.listening import LISTEN, spectrogram_picture
from lit_tasks.media.wav import wav_bytes


def sections(task: Any, data: Any) -> list[Html]:
    review, parts = task.best["review"], []
    if not (comparisons := review.get(LISTEN)):
        return []
    for clip in comparisons:
        versions = (_version(label, pcm, clip["rate"]) for label, pcm in clip["versions"].items())
        parts += [tag("h3", clip["name"]), tag("div", *versions, class_="versions")]
    scale = f"Each spectrogram spans 0 to {comparisons[0]['rate'] / 2000:g} kHz, and all share one scale of 90 dB."
    warning = [paragraph(review["warning"], "status")] if "warning" in review else []
    return [section("Listen", *warning, paragraph(scale), *parts)]


def _version(label: str, pcm: Tensor, rate: int) -> Html:
    Image.fromarray(spectrogram_picture(pcm, rate)).save(drawing := io.BytesIO(), "JPEG", quality=85)
    sound = "data:audio/wav;base64," + base64.b64encode(wav_bytes(pcm.numpy(), rate)).decode()
    return tag(
        "figure",
        tag("figcaption", label[:1].upper() + label[1:]),
        picture(drawing.getvalue(), "jpeg", f"Spectrogram: {label}"),
        tag("audio", controls="", src=sound),
    )
