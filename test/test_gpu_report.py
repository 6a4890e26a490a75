"""The report of a GPU keeps what it has when a part fails or hangs."""

import os

from benchmarks import gpu_report
from benchmarks.gpu_report import Part


def test_a_part_that_fails_or_hangs_spoils_no_other(tmp_path):
    parts = [
        Part("Crash", 60, ["-c", "print('so far'); raise SystemExit(3)"]),
        Part("Hang", 1, ["-c", "import time; time.sleep(60)"]),
        Part("Last", 60, ["-c", "print('a figure')"]),
    ]
    file = tmp_path / "report.md"
    assert not gpu_report.write(parts, file, dict(os.environ))
    text = file.read_text()
    for words in "status 3", "so far", "Hang: stopped", "Last: passed", "a figure":
        assert words in text


def test_the_limits_add_up_to_less_than_ten_minutes():
    assert sum(part.seconds for part in gpu_report.parts("cuda", False)) < 600
