"""The figures, the amount of work behind each, and the tables that compare them."""

from statistics import median

WORKERS = 2
CHAINS = {"chain10": (10, 300), "chain3": (3, 400), "chain1": (1, 600)}  # (steps, workflows)
FAN_OUT_ITEMS = 1000
LATENCY_TRIPS = 25
IO = BACKLOG = (3, 1000)  # (steps, workflows)
IO_SECONDS = 0.2
SLOW_CLIENTS = 20
SLOW_CLIENT_PAUSE = 0.05  # Longer than any client waits to put two hints in one message.

# Each of these gets a client, workers and an empty database of its own. The other figures share theirs.
SETUPS = ("remote", "io", "backlog")

# A system that cannot dispatch many workflows in one call stands in `chain1_many` with its `chain1`.
UNITS = {
    **dict.fromkeys([*CHAINS, "chain1_many"], "steps/s"),
    "fan_out": "items/s",
    "latency_ms": "ms",
    **dict.fromkeys(SETUPS, "steps/s"),
}
OURS = ("queuety", "queuety_mariadb")


def tables(samples, runs_on):
    """A table for each of our systems beside all the peers, under a line that names their databases.

    `samples[system][figure]` has a value for each round.
    """
    peers = [system for system in samples if system not in OURS]
    for systems in [[ours, *peers] for ours in OURS if ours in samples] or [peers]:
        caption = "; ".join(f"`{system}` on {runs_on[system]}" for system in systems)
        yield f"{caption}\n\n{_table({system: samples[system] for system in systems})}"


def _table(samples):
    """Medians and ranges in Markdown, and ratios if the first system is ours."""
    first, *others = samples
    peers = others if first in OURS else []
    header = ["Figure", *samples, *(f"{first} / {peer}" for peer in peers)]
    rows = []
    for figure, unit in UNITS.items():
        values = {system: figures.get(figure) for system, figures in samples.items()}
        if any(values.values()):
            summaries = [_summary(rounds, unit) for rounds in values.values()]
            ratios = [_ratio(values[first], values[peer]) for peer in peers]
            rows.append([f"`{figure}`, {unit}", *summaries, *ratios])
    return markdown(header, rows)


def markdown(header, rows):
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def _summary(rounds, unit):
    if not rounds:
        return "-"
    style = ".1f" if unit == "ms" else ",.0f"
    return f"{median(rounds):{style}} ({min(rounds):{style}} to {max(rounds):{style}})"


def _ratio(ours, theirs):
    return f"{median(ours) / median(theirs):.2f}x" if ours and theirs else "-"
