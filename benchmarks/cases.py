"""How fast cases are read, as a ratio to only parsing the same file.

python benchmarks/cases.py
"""

import csv
import json
import time
import tracemalloc
from collections import deque
from pathlib import Path
from tempfile import TemporaryDirectory

import yaml

from evalship.cases import read_cases


def write(path, count):
    rows = [
        {"input": f"Parcel {n} is late, and nobody answers the phone.", "expect": "shipping"}
        for n in range(count)
    ]
    with path.open("w", encoding="utf-8", newline="") as file:
        if path.suffix == ".csv":
            csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
        elif path.suffix == ".jsonl":
            file.writelines(json.dumps(row) + "\n" for row in rows)
        elif path.suffix == ".json":
            json.dump(rows, file, indent=2)
        else:
            yaml.dump(rows, file, Dumper=yaml.CSafeDumper)


PARSERS = {
    ".csv": csv.DictReader,
    ".jsonl": lambda file: map(json.loads, file),
    ".json": json.load,
    ".yaml": lambda file: yaml.load(file, yaml.CSafeLoader),
}


def parse(path):
    with path.open(encoding="utf-8", newline="") as file:
        deque(PARSERS[path.suffix](file), maxlen=0)


def read(path):
    deque(read_cases(path, folder=path.parent, columns={}), maxlen=0)


def seconds(work, path):
    started = time.process_time()
    work(path)
    return time.process_time() - started


def main():
    print("format    cases  µs a case  × parsing  peak MiB")
    with TemporaryDirectory() as folder:
        for suffix in PARSERS:
            for count in (10_000, 100_000):
                path = Path(folder, f"cases{suffix}")
                write(path, count)
                ours, bare = (min(seconds(work, path) for _ in range(2)) for work in (read, parse))
                tracemalloc.start()
                read(path)
                peak = tracemalloc.get_traced_memory()[1] / 2**20
                tracemalloc.stop()
                each = ours / count * 1e6
                print(f"{suffix[1:]:<7}{count:>8,}{each:>11.1f}{ours / bare:>11.1f}{peak:>10.1f}")


if __name__ == "__main__":
    main()
