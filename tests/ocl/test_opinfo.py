"""PyTorch's own OpInfo suite on the device."""

import sys

import pytest
from ocl.opinfo_run import all_names, run, tally

_DIES_ON_ONE = """
import json, os, sys
for name in map(str.strip, sys.stdin):
    if name == "bad":
        os._exit(9)
    print(json.dumps({"name": name, "status": "passes", "fallbacks": []}), flush=True)
"""


def test_a_run_survives_a_crash_and_counts_it():
    records = list(run(["first", "bad", "last"], worker=[sys.executable, "-c", _DIES_ON_ONE]))
    assert [record["status"] for record in records] == ["passes", "crashes", "passes"]
    assert tally(records) == {"all": 3, "passed": 2, "native": 2, "crashed": 1}


@pytest.mark.slow
def test_nearly_all_pass_most_need_no_host_and_none_crashes():
    records = list(run(all_names()))
    counts, failed = tally(records), [record for record in records if record["status"] != "passes"]
    assert counts["crashed"] == 0 and counts["passed"] >= 0.97 * counts["all"], failed
    assert counts["native"] >= 400
