"""Rerun the commands of docs/evidence.md, and write their output into the page.

    python -m tasks.evidence             lists the commands, with the CPU time that each last took
    python -m tasks.evidence TEXT ...    reruns those that contain any TEXT

In the page, a command stands in a comment, ``<!-- run: COMMAND -->``. All that follows it, up to ``<!-- end -->``, is
replaced by what the command prints, which must be Markdown, and by a line with its CPU time, the processor and the
commit. A command that fails leaves its old output in place.
"""

from __future__ import annotations

import argparse
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

from cpuinfo import get_cpu_info

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs" / "evidence.md"
BLOCK = re.compile(r"<!-- run: (?P<command>.+?) -->\n.*?<!-- end -->", re.DOTALL)

SECONDS = re.compile(r"`: ([\d,]+) CPU s,")


class CommandError(Exception):
    """A command crashed or printed nothing."""


def _git(*arguments: str) -> str:
    return subprocess.check_output(["git", *arguments], cwd=ROOT, text=True).strip()


def measure(command: str) -> str:
    """Run a command of the page on one thread, and return its block."""
    # The page and the figures are outputs, so changes to them leave the commit's name true.
    edited = _git("status", "--porcelain", "--", "*.py", "*.toml")
    commit = _git("rev-parse", "--short", "HEAD") + (" with uncommitted changes" if edited else "")
    environment = os.environ | {
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
        "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
        "OMP_NUM_THREADS": "1",
        "OPENBLAS_NUM_THREADS": "1",
    }
    before = os.times()
    result = subprocess.run(shlex.split(command), cwd=ROOT, env=environment, text=True, capture_output=True)
    # A scorecard exits with 1 when a case misses a standard, and that result belongs in the page too.
    if result.returncode not in (0, 1) or "Traceback" in result.stderr or not result.stdout.strip():
        raise CommandError(f"{command} failed:\n{result.stderr}")
    after = os.times()
    seconds = after.children_user + after.children_system - before.children_user - before.children_system
    return (
        f"<!-- run: {command} -->\n\n{result.stdout.strip()}\n\n"
        f"*`{command}`: {seconds:,.0f} CPU s, {get_cpu_info()['brand_raw']}, commit {commit}.*\n\n<!-- end -->"
    )


def write(command: str, block: str) -> None:
    page = PAGE.read_text(encoding="utf-8")
    PAGE.write_text(BLOCK.sub(lambda old: block if old["command"] == command else old[0], page), encoding="utf-8")


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "texts", nargs="*", metavar="TEXT", help="part of a command; a whole command chooses itself alone"
    )
    texts = parser.parse_args(argv).texts
    blocks = {block["command"]: block[0] for block in BLOCK.finditer(PAGE.read_text(encoding="utf-8"))}
    if not texts:
        for command, block in blocks.items():
            seconds = SECONDS.search(block)
            print(f"{seconds[1] if seconds else '?':>6} s  {command}")
        return 0
    chosen = []
    for text in texts:
        matches = [text] if text in blocks else [command for command in blocks if text in command]
        if not matches:
            parser.error(f"no command of the page contains {text!r}")
        chosen += matches
    status = 0
    for command in dict.fromkeys(chosen):
        print(command, flush=True)
        try:
            write(command, measure(command))
        except CommandError as error:
            print(error, file=sys.stderr)
            status = 1
    return status


if __name__ == "__main__":
    sys.exit(main())
