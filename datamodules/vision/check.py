"""Find the photos that cannot be decoded, and those that are copies."""

from collections import defaultdict
from pathlib import Path

from datamodules.checking import check_files, short_hash
from datamodules.findings import Findings
from datamodules.vision.sample import Sample
from lit_tasks.media.images import decode_image, read_image_bytes

# A JPEG decoded at this size is still read to its last byte, several times faster.
_CHECKED_SIZE = 256


def readable(samples: list[Sample], source: Path, findings: Findings) -> list[Sample]:
    """Return the samples that decode, with their hashes filled in, and report the rest as faults."""
    results = check_files([sample.file for sample in samples], _inspect, source, "image")
    good = []
    for sample, result in zip(samples, results, strict=True):
        if isinstance(result, str):
            findings.fault(f"{sample} {result}")
        else:
            sample.digest, sample.look = result
            good.append(sample)
    return good


def _inspect(path: Path) -> list[str]:
    """Return the hashes of the file and of its pixels."""
    data = read_image_bytes(path)
    image = decode_image(data, path, _CHECKED_SIZE)
    return [short_hash(data), short_hash(repr(image.size).encode() + image.tobytes())]


def copies(samples: list[Sample]) -> list[list[Sample]]:
    """Return each set of samples that show the very same pixels."""
    alike = defaultdict(list)
    for sample in samples:
        alike[sample.look].append(sample)
    return [same for same in alike.values() if len(same) > 1]
