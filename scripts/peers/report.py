"""The table of a run."""

from collections.abc import Collection
from statistics import mean
from typing import Any

from selfspec.cli import output

Replies = Collection[dict[str, Any]]
HEADER = (
    "mode", "tokens/s", "auto is", "first token, s", "whole reply, s", "peak MiB", "same as plain",
)  # fmt: skip


def rate(replies: Replies) -> float:
    """Decoded tokens a second. A reply's first token comes from its prefill."""
    seconds = sum(reply["decode_seconds"] for reply in replies)
    return sum(len(reply["token_ids"]) - 1 for reply in replies) / seconds if seconds else 0.0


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
    plain = _plain(mode, modes)["replies"]
    same = sum(x["token_ids"] == plain[turn]["token_ids"] for turn, x in mode["replies"].items())
    return [
        f"{rate(replies):.1f}",
        lead,
        f"{mean(x['prefill_seconds'] for x in replies):.2f}",
        f"{mean(x['prefill_seconds'] + x['decode_seconds'] for x in replies):.2f}",
        f"{max(x['peak_mib'] for x in replies):.0f}",
        f"{same}/{len(replies)}",
    ]


def _plain(mode: dict[str, Any], modes: dict[str, Any]) -> dict[str, Any]:
    """The engine's plain mode on the same 16-bit weights, or else its first."""
    kin = [other for other in modes.values() if other["engine"] == mode["engine"]]
    weights = mode["load"].get("weights")
    alike = [other for other in kin if other["load"].get("weights") == weights != "q8_0"]
    return (alike or kin)[0]
