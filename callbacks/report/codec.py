"""The report's sections for a codec."""

from typing import Any

from callbacks.report.page import Html, number, paragraph, section, table, tag
from lit_tasks.codec.module import Codec


def sections(task: Codec, data: Any) -> list[Html]:
    assert task.best is not None
    metrics, review, shape = task.best["scores"], task.best["review"], task.generator.shape
    names = [name for name in task.headline_metrics if name not in ("codebook_usage", "tokens_changed")]

    def cell(name: str) -> Html:
        start = metrics.get(f"baseline/{name}")
        return tag(
            "td", number(metrics.get(f"val/{name}")), "" if start is None else tag("small", f"from {number(start)}")
        )

    by_bandwidth = (
        [f"{kbps:g}", count, *(cell(f"{name}/{kbps:g}kbps") for name in names)]
        for count, kbps in zip(shape.levels, task.bandwidths, strict=True)
    )
    coverage = f"Scored on {review['clips']} clip(s) at {shape.sample_rate} Hz."
    if lacking := review["clips"] - review["clips_with_stoi"]:
        coverage += f" {lacking} of them have too little sound for STOI, and are left out of it."
    entries = f"Each has {shape.codebook_size} entries, and validation has {review['frames']:,} frames."
    if review["frames"] < 5 * shape.codebook_size:
        entries += " That is too few to reach every entry, so usage is understated."
    columns: dict[str, Any] = {
        "Codebook": range(1, len(review["usage"]) + 1),
        "Entries used": [f"{usage:.1%}" for usage in review["usage"]],
        "Perplexity": map(number, review["perplexity"]),
    }
    if "tokens_changed" in review:
        columns["Tokens changed"] = [f"{share:.1%}" for share in review["tokens_changed"]]
    return [
        section("Bandwidths", paragraph(coverage), table(("kbit/s", "Codebooks", *names), by_bandwidth)),
        section("Codebooks", paragraph(entries), table(list(columns), zip(*columns.values(), strict=True))),
    ]
