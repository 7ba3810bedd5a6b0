"""The results as Markdown."""

from collections.abc import Sequence
from decimal import Decimal

from .results import GROUPS, Outcome, Results

_VERDICT = ("Rowire ms", "times faster", "target", "met")


def markdown(results: Results) -> str:
    parts = []
    if results.race:
        head = ("link", "workload", "bare ms", "fastest peer, ms", "other peers, ms", *_VERDICT)
        parts.append(_table(head, [_race_cells(outcome) for outcome in results.race]))
    if results.arrays:
        arrays_head = ("Rowire as", "workload", "rival", "its best form", "rival ms", *_VERDICT)
        parts.append(_table(arrays_head, [_array_cells(outcome) for outcome in results.arrays]))
    if results.outcomes:
        met = sum(outcome.met for outcome in results.outcomes)
        parts.append(f"Targets met: {met} of {len(results.outcomes)}.")
    if results.failed:
        parts.append(f"**Failed, and so not shown: {', '.join(results.failed)}.**")
    versions = "; ".join(
        ", ".join(f"{name} {version}" for name, version in packages.items())
        for packages in results.versions.values()
    )
    parts.append(f"{results.caption}\nVersions, by environment: {versions}.")
    return "\n\n".join(parts) + "\n"


def _race_cells(outcome: Outcome) -> list[str]:
    fastest, *others = (f"{best.peer} {_ms(best.seconds)}" for best in outcome.peers)
    bare = "" if outcome.bare_s is None else _ms(outcome.bare_s)
    return [*_names(outcome), bare, fastest, ", ".join(others), *_verdict(outcome)]


def _array_cells(outcome: Outcome) -> list[str]:
    best = outcome.peers[0]
    return [*_names(outcome), best.peer, f"`{best.form}`", _ms(best.seconds), *_verdict(outcome)]


def _names(outcome: Outcome) -> list[str]:
    return [GROUPS[outcome.group], f"`{outcome.workload}`"]


def _verdict(outcome: Outcome) -> list[str]:
    met = "yes" if outcome.met else "**no**"
    return [_ms(outcome.rowire), outcome.printed_ratio, f"{outcome.target:g}", met]


def _ms(seconds: float) -> str:
    """Three significant digits, and no exponent."""
    return f"{Decimal(f'{seconds * 1000:.2e}'):f}"


def _table(head: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    first, *rest = (f"| {' | '.join(cells)} |" for cells in [head, *rows])
    return "\n".join([first, "|---" * len(head) + "|", *rest])
