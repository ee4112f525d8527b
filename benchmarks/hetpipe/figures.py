"""The studies' plots."""

import matplotlib
from matplotlib.figure import Figure


def _panels(rows, columns, height):
    figure = Figure(figsize=(10, height), layout="constrained")
    grid = figure.subplots(rows, columns, squeeze=False)
    for axes in grid.flat:
        axes.spines[["top", "right"]].set_visible(False)
    return figure, grid


def _save(figure, path, timing):
    figure.suptitle(f"times are {timing}", x=0.99, ha="right", fontsize=9, color="grey")
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "hetps"}):
        figure.savefig(path, metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))


def against_nm(results, path, timing):
    """`results[model][gpus][Nm]` is a summary."""
    figure, grid = _panels(2, len(results), 5.6)
    for (speed, busy), (model, workers) in zip(grid.T, results.items(), strict=True):
        for gpus, runs in workers.items():
            speed.plot(
                [*runs], [run["samples_per_second"] for run in runs.values()], ".-", label=gpus
            )
            shares = [100 * max(run["utilisation"][:4]) for run in runs.values()]
            busy.plot([*runs], shares, ".-")
        speed.set(title=model, ylabel="images/s", ylim=(0, None))
        busy.set(xlabel="Nm", ylabel="the busiest GPU's utilisation, %", ylim=(0, 102))
    figure.legend(*speed.get_legend_handles_labels(), loc="outside right center", frameon=False)
    _save(figure, path, timing)


def allocations(results, path, timing):
    """`results[model][label]` is a speed."""
    figure, (row,) = _panels(1, len(results), 3)
    for axes, (model, speeds) in zip(row, results.items(), strict=True):
        colours = ["grey" if "all-reduce" in label else "#2f6fba" for label in speeds]
        axes.bar_label(axes.barh([*speeds], [*speeds.values()], color=colours), fmt=" %.0f")
        axes.set(title=model, xlabel="images/s")
        axes.invert_yaxis()
    _save(figure, path, timing)


def growth(results, path, timing):
    """`results[model][method][gpus]` is a speed."""
    figure, (row,) = _panels(1, len(results), 3.2)
    for axes, (model, methods) in zip(row, results.items(), strict=True):
        for method, speeds in methods.items():
            axes.plot([*speeds], [*speeds.values()], "o-", label=method)
        axes.set(title=model, xlabel="GPUs", ylabel="images/s", ylim=(0, None))
    axes.legend(frameon=False)
    _save(figure, path, timing)


def convergence(results, target, path, timing):
    """`results[label]` are a sweep's trials, one for each seed."""
    figure, ((axes,),) = _panels(1, 1, 3.8)
    for number, (label, trials) in enumerate(results.items()):
        for trial in (trial for trial in trials if trial.curve):
            name = label if trial is trials[0] else None
            axes.plot(*zip(*trial.curve, strict=True), color=f"C{number}", linewidth=1, label=name)
    axes.axhline(100 * target, color="grey", linestyle="--")
    axes.set(xlabel="seconds", ylabel="test accuracy, %", ylim=(65, None))
    axes.legend(frameon=False)
    _save(figure, path, timing)
