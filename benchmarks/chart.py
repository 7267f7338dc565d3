"""Draws compare.py's results for its first model: python -m benchmarks.chart compare.json > compare.svg"""

import json
import sys
from html import escape
from pathlib import Path

from litert_lm.benchmark.tables import figure

PANELS = {
    "decode_rate": ("Decode", "tokens/s, higher is better"),
    "prefill_rate": ("Prefill", "tokens/s, higher is better"),
    "first_token_ms": ("First token", "ms, lower is better"),
    "warm_start_s": ("Process start to first token", "s, lower is better"),
}
PANEL_WIDTH, LABEL_WIDTH, BAR_WIDTH, LINE, MARGIN = 410, 90, 240, 24, 20
OURS, PEERS, INK, FAINT = "#2563eb", "#9ca3af", "#111827", "#6b7280"


def draw(results):
    rows = {}
    for row in results["rows"]:
        rows.setdefault(row["runtime"], row)
    panels = [key for key in PANELS if any(key in row for row in rows.values())]
    panel_height, shapes = LINE * (len(rows) + 2), []
    for index, key in enumerate(panels):
        x, y = MARGIN + index % 2 * PANEL_WIDTH, MARGIN + 12 + index // 2 * panel_height
        title, unit = PANELS[key]
        shapes.append(f'<text x="{x}" y="{y}"><tspan font-weight="600">{title}</tspan> ({unit})</text>')
        values = {runtime: row[key] for runtime, row in rows.items() if key in row}
        for runtime, value in values.items():
            y, length = y + LINE, BAR_WIDTH * value / max(values.values())
            colour = OURS if runtime.startswith("Ours") else PEERS
            shapes += [
                f'<text x="{x}" y="{y}">{escape(runtime)}</text>',
                f'<rect x="{x + LABEL_WIDTH}" y="{y - 13}" width="{length:.1f}" height="17" rx="2" fill="{colour}"/>',
                f'<text x="{x + LABEL_WIDTH + length + 6:.1f}" y="{y}">{figure(value)}</text>',
            ]
    width, height = 2 * (PANEL_WIDTH + MARGIN), 2 * MARGIN + (len(panels) + 1) // 2 * panel_height
    first = results["rows"][0]
    caption = f"{first['model']} on {first.get('device', 'an unknown device').rsplit(' (', 1)[0]}"
    return "\n".join([
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}" '
        f'font-family="system-ui, sans-serif" font-size="13" fill="{INK}">',
        f'<rect width="{width}" height="{height}" rx="6" fill="#fff"/>',
        *shapes,
        f'<text x="{MARGIN}" y="{height - MARGIN}" fill="{FAINT}">{escape(caption)}</text>',
        "</svg>\n",
    ])  # fmt: skip


if __name__ == "__main__":
    sys.stdout.write(draw(json.loads(Path(sys.argv[1]).read_text(encoding="utf-8-sig"))))
