"""Runs `generate` with and without drafts, and draws what it printed for the README."""

import shlex
import subprocess
import sys
from io import StringIO
from pathlib import Path

from rich.console import Console
from rich.terminal_theme import MONOKAI
from rich.text import Text

from selfspec.host.files import replacing

PROMPT = "Write a Python function that checks whether a number is prime."
ROOT = Path(__file__).resolve().parents[1]
PICTURE = ROOT / "docs" / "run.svg"
PAGE = """<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}">
<style>text {{ font: {char_height}px "DejaVu Sans Mono", Menlo, Consolas, monospace }}
{styles}</style>
<defs>{lines}</defs>{chrome}
<g transform="translate({terminal_x}, {terminal_y})">{backgrounds}{matrix}</g>
</svg>
"""

if __name__ == "__main__":
    console = Console(record=True, width=100, file=StringIO())
    for flags in ["--show-drafts"], ["--draft", "none"]:
        words = ["-m", "selfspec.generate", PROMPT, "--max-new-tokens", "96", *flags]
        console.print(Text(f"$ python {shlex.join(words)}", "bold"))
        printed = subprocess.check_output([sys.executable, *words], stderr=subprocess.STDOUT)
        lines = Text.from_ansi(printed.decode().replace(f"{ROOT}/", "")).split()
        console.print(*lines if flags == ["--show-drafts"] else ["…", lines[-1]], sep="\n")
    with replacing(PICTURE) as scratch:
        scratch.write_text(console.export_svg(title="", theme=MONOKAI, code_format=PAGE), "utf-8")
