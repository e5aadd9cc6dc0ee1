"""The table of a run."""

from collections.abc import Collection
from statistics import mean
from typing import Any

from selfspec.cli import output

Replies = Collection[dict[str, Any]]
HEADER = (
    "mode", "tokens/s", "auto is", "with no head", "first token, s", "whole reply, s",
    "reply tokens", "peak MiB", "same as its plain", "same as ours",
)  # fmt: skip


def rate(replies: Replies) -> float:
    seconds = sum(reply["decode_seconds"] for reply in replies)
    return sum(reply["decoded"] for reply in replies) / seconds if seconds else 0.0


def print_table(modes: dict[str, Any]) -> None:
    rows = [[name, *_cells(mode, modes)] for name, mode in modes.items()]
    output.table([HEADER, *rows])
    print()
    output.note("selfspec's lookup began each reply with an empty store.")
    for name, mode in modes.items():
        if mode["audition"]:
            print(f"{name} ran with {mode['load'] | mode['call']}")


def _cells(mode: dict[str, Any], modes: dict[str, Any]) -> list[str]:
    replies = mode["replies"].values()
    return [
        f"{rate(replies):.1f}",
        _lead(modes.get("selfspec auto"), mode),
        _lead(modes.get("selfspec auto, no head"), mode),
        f"{mean(x['prefill_seconds'] for x in replies):.2f}",
        f"{mean(x['prefill_seconds'] + x['decode_seconds'] for x in replies):.2f}",
        f"{mean(len(x['token_ids']) for x in replies):.0f}",
        f"{max(x['peak_mib'] for x in replies):.0f}",
        _same(mode, _plain(mode, modes)),
        _same(mode, modes.get("selfspec none")),
    ]


def _lead(ours: dict[str, Any] | None, mode: dict[str, Any]) -> str:
    """On the prompts that `mode` ran."""
    if not ours or not (theirs := rate(mode["replies"].values())):
        return "-"
    return f"{rate([ours['replies'][turn] for turn in mode['replies']]) / theirs:.2f}x"


def _same(mode: dict[str, Any], other: dict[str, Any] | None) -> str:
    """On the prompts that both ran."""
    if other is None or other is mode:
        return "-"
    ours, theirs = mode["replies"], other["replies"]
    same = [ours[i]["token_ids"] == theirs[i]["token_ids"] for i in ours.keys() & theirs.keys()]
    return f"{sum(same)}/{len(same)}"


def _plain(mode: dict[str, Any], modes: dict[str, Any]) -> dict[str, Any]:
    """The engine's plain mode on the same 16-bit weights, or else its first."""
    kin = [other for other in modes.values() if other["engine"] == mode["engine"]]
    weights = mode["load"].get("weights")
    alike = [other for other in kin if other["load"].get("weights") == weights != "q8_0"]
    return (alike or kin)[0]
