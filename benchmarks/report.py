"""What a large HTML report costs to write, and how soon it opens and filters in Chromium.

    python benchmarks/report.py [CASES]

The run is a cheap one: every reply is in the cache. One case in five fails, with a sentence to
mark word by word. Exits 1 if writing the report takes more CPU than that run.
"""

import json
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from chromium import launched
from scripted import Server

SENTENCE = "Order {} left our warehouse on Monday and should reach you within {} business days."
PAINTED = "new Promise(done => requestAnimationFrame(() => setTimeout(done)))"


def write_suite(cases):
    rows = (
        {
            "input": f"Where is my order {n}",
            "expect": SENTENCE.format(n, "five" if n % 5 else "two"),
            "tags": [f"shop-{n % 7}"],
        }
        for n in range(cases)
    )
    Path("orders.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    suite = {"model": "openai:m", "cases": "orders.jsonl", "checks": [{"max_words": 40}, "equals"]}
    Path("orders.eval.yaml").write_text(json.dumps(suite))


def cpu_of_run(*options):
    def used():
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    before = used()
    command = [sys.executable, "-m", "evalship", "run", "orders.eval.yaml", *options]
    ran = subprocess.run(command, capture_output=True, text=True)
    assert ran.returncode == 1 and not ran.stderr, ran.stderr
    return used() - before


def in_browser(browser, path):
    """For each step, the seconds until it is painted and the CPU seconds of the page's thread."""
    with browser.new_page() as page:
        session = page.context.new_cdp_session(page)
        session.send("Performance.enable", {"timeDomain": "threadTicks"})

        def clocks():
            metrics = session.send("Performance.getMetrics")["metrics"]
            busy = next(one["value"] for one in metrics if one["name"] == "TaskDuration")
            return time.perf_counter(), busy

        steps = {
            "open": lambda: page.goto(path.as_uri()),
            "filter": lambda: page.evaluate("document.querySelector('[value^=wrong]').click()"),
            "search": lambda: page.fill("[name=q]", "order 9995 two"),
        }
        seconds = {}
        for name, step in steps.items():
            before = clocks()
            step()
            page.evaluate(PAINTED)
            seconds[name] = [end - start for start, end in zip(before, clocks(), strict=True)]
        return seconds


def main(cases):
    server = Server()
    server.reply = lambda call: SENTENCE.format(call.text.split()[-1], "five")
    os.environ.update(OPENAI_BASE_URL=server.url, EVALSHIP_HOME=".evalship")
    write_suite(cases)
    cpu_of_run()
    pairs = [(cpu_of_run(), cpu_of_run("--html", "report.html")) for _ in range(3)]
    run, both = map(min, zip(*pairs, strict=True))
    server.close()
    path = Path("report.html").absolute()
    with launched(shutil.which("chromium")) as browser:
        tries = [in_browser(browser, path) for _ in range(3)]
    print(f"{cases:,} cases, {path.stat().st_size / 1e6:.1f} MB; the best of 3")
    print(f"CPU: run {run:.2f} s, report {both - run:.2f} s ({(both - run) / run:.2f} of the run)")
    for name in tries[0]:
        wall, busy = map(min, zip(*(one[name] for one in tries), strict=True))
        print(f"{name}: {wall:.2f} s, with {busy:.2f} s of CPU on the page's thread")
    return int(both > 2 * run)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        sys.exit(main(int(sys.argv[1]) if sys.argv[1:] else 10_000))
