"""Rerun the commands of docs/evidence.md, and write their output into the page.

    python -m tasks.evidence             lists the commands
    python -m tasks.evidence TEXT ...    reruns those that contain any TEXT

In the page, a command stands in a comment, ``<!-- run: COMMAND -->``. All that follows it, up to ``<!-- end -->``, is
replaced by what the command prints, which must be Markdown, and by a line on when and where it ran.
"""

from __future__ import annotations

import argparse
import datetime
import os
import platform
import re
import shlex
import subprocess
import sys
from pathlib import Path

from cpuinfo import get_cpu_info

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs" / "evidence.md"
BLOCK = re.compile(r"<!-- run: (?P<command>.+?) -->\n.*?<!-- end -->", re.DOTALL)


def _git(*arguments: str) -> str:
    return subprocess.check_output(["git", *arguments], cwd=ROOT, text=True).strip()


def measure(command: str) -> str:
    """Run a command of the page on one thread, and return its block."""
    # The page and the figures are outputs, so changes to them leave the commit's name true.
    edited = _git("status", "--porcelain", "--", "*.py", "*.toml")
    commit = _git("rev-parse", "--short", "HEAD") + (" with uncommitted changes" if edited else "")
    environment = os.environ | {
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
        "PYTHONPATH": str(ROOT),
        "OMP_NUM_THREADS": "1",
        "OPENBLAS_NUM_THREADS": "1",
    }
    before = os.times()
    result = subprocess.run(shlex.split(command), cwd=ROOT, env=environment, text=True, capture_output=True)
    # A scorecard exits with 1 when a case misses a standard, and that result belongs in the page too.
    if result.returncode not in (0, 1) or "Traceback" in result.stderr or not result.stdout.strip():
        sys.exit(f"{command} failed:\n{result.stderr}")
    after = os.times()
    seconds = after.children_user + after.children_system - before.children_user - before.children_system
    return (
        f"<!-- run: {command} -->\n\n{result.stdout.strip()}\n\n"
        f"*`{command}` took {seconds:,.0f} CPU seconds on {datetime.date.today()}, at commit {commit}. "
        f"{get_cpu_info()['brand_raw']}, {platform.system()}, Python {platform.python_version()}.*\n\n<!-- end -->"
    )


def write(command: str, block: str) -> None:
    page = PAGE.read_text(encoding="utf-8")
    PAGE.write_text(BLOCK.sub(lambda old: block if old["command"] == command else old[0], page), encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("texts", nargs="*", metavar="TEXT")
    texts = parser.parse_args().texts
    commands = [block["command"] for block in BLOCK.finditer(PAGE.read_text(encoding="utf-8"))]
    chosen = [command for command in commands if any(text in command for text in texts)]
    if texts and not chosen:
        parser.error("no command of the page contains that text")
    for command in chosen or commands:
        print(command, flush=True)
        if chosen:
            write(command, measure(command))


if __name__ == "__main__":
    main()
