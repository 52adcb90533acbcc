"""Find the photos that cannot be decoded, those that decode as blank, and those that are copies."""

import base64
import functools
from collections import defaultdict
from pathlib import Path
from typing import Any

from datamodules.checking import check_files, short_hash
from datamodules.findings import Findings
from datamodules.vision.sample import Sample
from lit_tasks.errors import UserError, listed
from lit_tasks.media.images import PEAK, decode_image, read_image_bytes, thumbnail

# A JPEG decoded at this size is still read to its last byte, several times faster.
_CHECKED_SIZE = 256
# Of 255.
_BLANK_WITHIN = 3
# Below this, 16-bit images keep 32 shades at most.
_DIM_PEAK = 2**13


def readable(
    samples: list[Sample], source: Path, findings: Findings, white_level: int | None = None, training: bool = False
) -> list[Sample]:
    """Return the samples that decode, with their hashes and thumbnails filled in, and report the rest as faults."""
    inspect = functools.partial(_inspect, white_level=white_level)
    remembered_as = source if white_level is None else source / str(white_level)
    results = check_files([sample.file for sample in samples], inspect, remembered_as, "image")
    good, blank, peak = [], [], 0
    for sample, result in zip(samples, results, strict=True):
        if isinstance(result, str):
            findings.fault(f"{sample} {result}")
        else:
            sample.digest, sample.look, sample.thumbnail, is_blank, own_peak = result
            good.append(sample)
            blank += [sample] * is_blank
            peak = max(peak, own_peak)
    _judge_pixels(blank, len(good), peak if white_level is None else 0, findings, training)
    return good


def _inspect(path: Path, white_level: int | None) -> list[Any]:
    """Return the hashes of the file and of its pixels, a thumbnail, whether it is blank, and a 16-bit file's peak."""
    data = read_image_bytes(path)
    image = decode_image(data, path, _CHECKED_SIZE, white_level)
    hashes = [short_hash(data), short_hash(repr(image.size).encode() + image.tobytes())]
    small = thumbnail(image)
    blank = False
    if max(small) <= _BLANK_WITHIN or min(small) >= 255 - _BLANK_WITHIN:  # a thumbnail may have lost a few stars
        levels: Any = image.getextrema()
        blank = all(highest - lowest <= _BLANK_WITHIN for lowest, highest in levels)
    return [*hashes, base64.b64encode(small).decode(), blank, image.info.get(PEAK, 0)]


def _judge_pixels(blank: list[Sample], count: int, peak: int, findings: Findings, training: bool) -> None:
    dim = 0 < peak < _DIM_PEAK
    remedy = (
        f"The 16-bit images use values up to {peak:,} of 65,535. To scale them by that range, train with "
        f"--model.white_level {2 ** peak.bit_length() - 1}."
        if dim
        else "16-bit colour is read by its upper 8 bits, and transparency as white. Save them as a viewer shows them."
    )
    seen = f"{len(blank)} of {count} images decode as all black or all white: {listed(map(str, blank), 3)}."
    if training and len(blank) * 2 > count:
        raise UserError(f"{seen} {remedy}")
    if blank:
        findings.warn(f"{seen} {remedy}" if dim else seen)
    elif dim:
        findings.warn(f"the images decode as nearly black. {remedy}")


def copies(samples: list[Sample]) -> list[list[Sample]]:
    """Return each set of samples that show the very same pixels."""
    alike = defaultdict(list)
    for sample in samples:
        alike[sample.look].append(sample)
    return [same for same in alike.values() if len(same) > 1]
