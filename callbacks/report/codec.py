"""The report's sections for a codec."""

from typing import Any

from callbacks.report.page import Html, number, paragraph, section, table
from lit_tasks.codec.module import Codec


def sections(task: Codec, data: Any) -> list[Html]:
    assert task.best is not None
    metrics, review, shape = task.best["scores"], task.best["review"], task.generator.shape
    names = [name for name in task.headline_metrics if name != "codebook_usage"]
    by_bandwidth = (
        [f"{kbps:g}", count, *(number(metrics.get(f"val/{name}/{kbps:g}kbps")) for name in names)]
        for count, kbps in zip(shape.levels, task.bandwidths, strict=True)
    )
    coverage = f"Scored on {review['clips']} clip(s) at {shape.sample_rate} Hz."
    if lacking := review["clips"] - review["clips_with_stoi"]:
        coverage += f" {lacking} of them have too little sound for STOI, and are left out of it."
    entries = f"Each has {shape.codebook_size} entries, and validation has {review['frames']:,} frames."
    if review["frames"] < 5 * shape.codebook_size:
        entries += " That is too few to reach every entry, so usage is understated."
    use = (
        (place, f"{usage:.1%}", number(spread))
        for place, (usage, spread) in enumerate(zip(review["usage"], review["perplexity"], strict=True), 1)
    )
    return [
        section("Bandwidths", paragraph(coverage), table(("kbit/s", "Codebooks", *names), by_bandwidth)),
        section("Codebooks", paragraph(entries), table(("Codebook", "Entries used", "Perplexity"), use)),
    ]
