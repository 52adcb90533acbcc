"""Times, sizes and tables as people read them."""

import textwrap
from collections.abc import Sequence


def time_text(time: float, physical: bool = True) -> str:
    """`physical` times are milliseconds; others are in the user's own unit."""
    if not physical:
        return f"{time:.8g}"
    return f"{time / 1000:,.3f}".rstrip("0").rstrip(".") + " s" if time >= 1000 else f"{time:.4g} ms"


def size_text(size: float, physical: bool = True) -> str:
    if not physical:
        return f"{size:.6g}"
    power = max((power for power in (1, 2, 3) if size >= 1024**power), default=1)
    return f"{size / 1024**power:,.1f} {'KMG'[power - 1]}iB"


def wrapped(lines: Sequence[str]) -> str:
    return "\n".join(textwrap.fill(line, 120, subsequent_indent="  ", break_on_hyphens=False) for line in lines)


def table(header: Sequence[str], rows: Sequence[Sequence[object]], left: Sequence[int] = (0,)) -> str:
    """Align the columns numbered in `left` to the left, and the others to the right."""
    cells = [list(header), *([str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  ".join(
            cell.ljust(widths[at]) if at in left else cell.rjust(widths[at]) for at, cell in enumerate(row)
        ).rstrip()
        for row in cells
    )
