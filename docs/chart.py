"""``python -m docs.chart`` draws speed.svg from the tables of performance.md. It needs Matplotlib."""

from pathlib import Path

import matplotlib.pyplot as plt

_HERE = Path(__file__).parent
_ROWS = {
    "Fashion-MNIST, 10,000 queries": "Search, Fashion-MNIST",
    "1M x 128, 10,000 queries": "Search, 1M x 128",
    "Sentence embeddings, 16,000 x 384, cosine, 4,000 queries": "Search, 16,000 embeddings",
    "1M x 2, 100,000 queries": "Search, 1M x 2",
    "Least squares, 2M x 100 float64": "Least squares, 2M x 100",
    "Lasso, 2M x 100": "Lasso, 2M x 100",
    "Logistic, 1M x 100, badly scaled; 5 passes": "Logistic, 1M x 100",
}

if __name__ == "__main__":
    lines = (_HERE / "performance.md").read_text().splitlines()
    table = {
        cells[0]: cells for line in lines for cells in [[cell.strip(" *") for cell in line.split("|")[1:]]] if cells
    }
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "speed"})
    figure, axes = plt.subplots(figsize=(8, 3.8), layout="constrained")
    for column, shift, label, colour in (3, -0.2, "Dask cluster", "#1f5fa8"), (4, 0.2, "In memory", "#9dbfe3"):
        ratios = [float(table[row][column]) for row in _ROWS]
        bars = axes.barh([i + shift for i in range(len(ratios))], ratios, 0.38, label=label, color=colour)
        axes.bar_label(bars, padding=3, fontsize=9)
    axes.axvline(1, color="#444", linewidth=1, linestyle="--")
    axes.set_yticks(range(len(_ROWS)), [f"{name} (vs {table[row][1]})" for row, name in _ROWS.items()])
    axes.invert_yaxis()
    axes.set_xlabel("Times as fast as the fastest peer, on the same 2 CPU cores")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(_HERE / "speed.svg", metadata={"Date": None, "Creator": None})
