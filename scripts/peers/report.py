"""The table of a run."""

from collections.abc import Collection
from statistics import mean
from typing import Any

from selfspec.cli import output

Replies = Collection[dict[str, Any]]
HEADER = (
    "mode", "tokens/s", "auto is", "first token, s", "whole reply, s", "reply tokens", "peak MiB",
    "same as its plain", "same as ours",
)  # fmt: skip


def rate(replies: Replies) -> float:
    seconds = sum(reply["decode_seconds"] for reply in replies)
    return sum(reply["decoded"] for reply in replies) / seconds if seconds else 0.0


def print_table(modes: dict[str, Any]) -> None:
    rows = [[name, *_cells(mode, modes)] for name, mode in modes.items()]
    output.table([HEADER, *rows])
    print()
    for name, mode in modes.items():
        if mode["audition"]:
            print(f"{name} ran with {mode['load'] | mode['call']}")


def _cells(mode: dict[str, Any], modes: dict[str, Any]) -> list[str]:
    replies, lead = mode["replies"].values(), "-"
    if "selfspec auto" in modes and rate(replies):  # On the prompts that this mode ran.
        auto = [modes["selfspec auto"]["replies"][turn] for turn in mode["replies"]]
        lead = f"{rate(auto) / rate(replies):.2f}x"
    return [
        f"{rate(replies):.1f}",
        lead,
        f"{mean(x['prefill_seconds'] for x in replies):.2f}",
        f"{mean(x['prefill_seconds'] + x['decode_seconds'] for x in replies):.2f}",
        f"{mean(len(x['token_ids']) for x in replies):.0f}",
        f"{max(x['peak_mib'] for x in replies):.0f}",
        _same(mode, _plain(mode, modes)),
        _same(mode, modes["selfspec none"]) if "selfspec none" in modes else "-",
    ]


def _same(mode: dict[str, Any], other: dict[str, Any]) -> str:
    ours, theirs = mode["replies"], other["replies"]
    return f"{sum(ours[i]['token_ids'] == theirs[i]['token_ids'] for i in ours)}/{len(ours)}"


def _plain(mode: dict[str, Any], modes: dict[str, Any]) -> dict[str, Any]:
    """The engine's plain mode on the same 16-bit weights, or else its first."""
    kin = [other for other in modes.values() if other["engine"] == mode["engine"]]
    weights = mode["load"].get("weights")
    alike = [other for other in kin if other["load"].get("weights") == weights != "q8_0"]
    return (alike or kin)[0]
