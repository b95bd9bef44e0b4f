"""The README's chart."""

from pathlib import Path

from matplotlib.figure import Figure

PANELS = {
    "The training loop waits": "MB: the training loop waits",
    "Blocking save, until durable": "MB: until durable",
    "Restore, cold cache": "restore, cold cache",
    "Later LoRA save, until durable": "later saves: until durable",
}


def draw(medians: dict[str, dict[str, float]], path: Path) -> None:
    found = {
        title: times for title, ending in PANELS.items() for name, times in medians.items() if name.endswith(ending)
    }
    if len(found) < len(PANELS):
        return
    figure = Figure(figsize=(10, 4.4), layout="constrained")
    figure.suptitle("distilgpt2 with AdamW; median milliseconds, shorter is better", fontsize=11)
    for axes, (title, times) in zip(figure.subplots(2, 2).flat, found.items(), strict=True):
        colours = ["#1f6feb" if name == "tensorkeep" else "#b6bec8" for name in times]
        axes.bar_label(
            axes.barh(list(times), [1000 * t for t in times.values()], color=colours), fmt="{:,.0f}", padding=3
        )
        axes.set_title(title, loc="left", fontsize=10, fontweight="bold")
        axes.set(xticks=[], xmargin=0.12, frame_on=False)
        axes.tick_params(length=0)
        axes.invert_yaxis()
    figure.savefig(path, dpi=110)
