"""Run the benchmarks, all or those named: python -m benchmarks full lora"""

import argparse
import os
import platform

import torch

from benchmarks import chart, frameworks, long_runs, memory, ranks, remote, saving
from benchmarks.harness import REPEATS, RESULTS, Report

SECTIONS = {
    section.__name__: section
    for section in (
        *(
            saving.full,
            saving.restores,
            saving.lora,
            saving.small,
            saving.agents,
            saving.training,
            memory.memory,
            memory.scale,
        ),
        *(
            long_runs.long_runs,
            ranks.ranks,
            ranks.large_index,
            remote.compression,
            remote.transfer,
            frameworks.frameworks,
        ),
    )
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=", ".join(SECTIONS))
    names = parser.parse_args().sections or list(SECTIONS)
    if unknown := set(names) - SECTIONS.keys():
        parser.error(f"no section {sorted(unknown)}; choose from {', '.join(SECTIONS)}")
    versions = f"Python {platform.python_version()}, torch {torch.__version__}"
    print(f"{os.cpu_count()} cores, {platform.system()}, {versions}; {REPEATS} repeats")
    report = Report()
    for name in names:
        SECTIONS[name](report)
    report.conclude()
    chart.draw(report.medians, RESULTS / "chart.png")
