"""The figures, the amount of work behind each, and the table that compares them."""

from statistics import median

WORKERS = 2
CHAINS = {"chain10": (10, 300), "chain3": (3, 400), "chain1": (1, 600)}  # (steps, workflows)
FAN_OUT_ITEMS = 1000
LATENCY_TRIPS = 25

# A system that cannot dispatch many workflows in one call stands in `chain1_many` with its `chain1`.
UNITS = {**dict.fromkeys([*CHAINS, "chain1_many"], "steps/s"), "fan_out": "items/s", "latency_ms": "ms"}
OURS = "queuety"


def table(samples):
    """A Markdown table of medians, ranges and ratios, from `samples[system][figure]`: a value per round."""
    peers = [system for system in samples if system != OURS] if OURS in samples else []
    header = ["Figure", *samples, *(f"{OURS} / {peer}" for peer in peers)]
    rows = []
    for figure, unit in UNITS.items():
        values = {system: figures.get(figure) for system, figures in samples.items()}
        if any(values.values()):
            summaries = [_summary(rounds, unit) for rounds in values.values()]
            ratios = [_ratio(values[OURS], values[peer]) for peer in peers]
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
