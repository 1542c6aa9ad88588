#!/usr/bin/env python3
"""Breaks each rule in rules/, one at a time, and expects each of its tests to fail.

    tests/mutations/run.py            all rules
    tests/mutations/run.py NAME...    those whose names hold one of these
    tests/mutations/run.py --check    only whether the rules still fit the code

A rule replaces the text `find` in `file` with `put`. There, FOUND stands for the replaced text, and BROKEN
is true while this rule is tried. A test is a filter for the end-to-end tests, or a target and its arguments.

All breakages are built into one copy of the checkout. The variable BROKEN switches one on.
"""

import json
import os
import re
import subprocess
import sys
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
COPY = ROOT / "target/mutations"
RULES = {
    name: rule
    for file in sorted(Path(__file__).with_name("rules").glob("*.toml"))
    for name, rule in tomllib.loads(file.read_text()).items()
}
NOTHING = "nothing broken"


def broken_files():
    files, misfits = {}, []
    for name, rule in RULES.items():
        path = ROOT / rule["file"]
        text = files.get(rule["file"]) or (path.read_text() if path.exists() else "")
        if text.count(rule["find"]) != 1:
            misfits.append(f"{name}: {rule['file']} must hold this once: {rule['find']}")
        switch = f'std::env::var_os("BROKEN").is_some_and(|rule| rule == "{name}")'
        put = rule["put"].replace("BROKEN", switch).replace("FOUND", rule["find"])
        files[rule["file"]] = text.replace(rule["find"], put)
    if misfits:
        sys.exit("\n".join(misfits))
    return files


def build(broken):
    """Returns each test program by the name of its target."""
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    for file in COPY.rglob("*.rs"):
        name = file.relative_to(COPY)
        if name.parts[0] != "target" and not (ROOT / name).exists():
            file.unlink()
    for name in subprocess.check_output(listing, cwd=ROOT, text=True).split("\0"):
        source, copy = ROOT / name, COPY / name
        if source.is_file():
            content = broken[name].encode() if name in broken else source.read_bytes()
            if not copy.exists() or copy.read_bytes() != content:
                copy.parent.mkdir(parents=True, exist_ok=True)
                copy.write_bytes(content)
                copy.chmod(source.stat().st_mode)
    cargo = "cargo test --locked --workspace --no-run --message-format=json-render-diagnostics"
    targets = "--lib --bins --test e2e --test chaos --target-dir target"
    output = subprocess.check_output([*cargo.split(), *targets.split()], cwd=COPY, text=True)
    # For the programs that the end-to-end tests start.
    subprocess.check_output([*cargo.split(), "--target-dir", "target"], cwd=COPY)
    built = (json.loads(line) for line in output.splitlines())
    return {
        each["target"]["name"]: each["executable"]
        for each in built
        if each.get("executable") and each["profile"]["test"]
    }


def outcome(programs, rule, test):
    target, *arguments = test.split() if " " in test else ("e2e", test)
    ran = subprocess.run(
        [programs[target], *arguments],
        cwd=COPY,
        env=os.environ | {"BROKEN": rule},
        capture_output=True,
        text=True,
        errors="replace",
        check=False,
    )
    if "running 0 tests" in ran.stdout:
        return "NO SUCH TEST"
    if ran.returncode == 0:
        return "passes"
    # So that a reader can see whether it failed for the right reason.
    cause = re.search(r"panicked at .*\n(.*\n.*)|(.*)\nThe logs are in", ran.stdout + ran.stderr)
    return "fails: " + (" ".join((cause[1] or cause[2]).split())[:160] if cause else "")


def main():
    broken = broken_files()
    if sys.argv[1:] == ["--check"]:
        return
    if "SHARDGATE_BROKERS" not in os.environ:
        # Brokers that start again and again spend most of their time in the slower of Java's compilers.
        os.environ["KAFKA_OPTS"] = "-XX:TieredStopAtLevel=1"
        with_kafka = ROOT / "tests/servers/with-kafka"
        os.execv(with_kafka, [with_kafka, sys.executable, *sys.argv])
    programs = build(broken)
    wanted = [name for name in RULES if any(part in name for part in sys.argv[1:] or [""])]
    trials = [(name, test) for name in wanted for test in RULES[name]["tests"]]
    # A test that fails anyway shows nothing.
    trials = [(NOTHING, test) for test in sorted({test for _, test in trials})] + trials
    gaps = 0
    # A chaos test starts three brokers and three workers, so other tests would time out beside it.
    alone = [trial for trial in trials if trial[1].startswith("chaos ")]
    shared = [trial for trial in trials if trial not in alone]
    for group, threads in [(shared, int(os.environ.get("RUST_TEST_THREADS", "4"))), (alone, 1)]:
        with ThreadPoolExecutor(threads) as pool:
            results = pool.map(lambda trial: outcome(programs, *trial), group)
            for (name, test), result in zip(group, results):
                print(f"{name}: {test} {result}", flush=True)
                gaps += not result.startswith("passes" if name == NOTHING else "fails")
    if gaps:
        sys.exit(f"{gaps} of {len(trials)} results are wrong")


main()
