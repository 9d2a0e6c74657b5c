"""Input past a limit is refused, and input below it does not fill the memory."""

import gzip
import os
import sys

import pytest
from conftest import ROOT, Shell

CAPPED = ["bash", "-c", 'ulimit -v 2000000; exec "$@"', "--"]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap")
@pytest.mark.parametrize(("name", "start"), [("note.txt", b""), ("a.csv.gz", b"text\n"), ("a.jsonl.gz", b'{"text": "')])
def test_a_note_of_a_gigabyte_is_refused_in_2_gb(tmp_path, name, start):
    block = b"fever " * 2_000_000
    if name.endswith(".gz"):
        (tmp_path / name).write_bytes(gzip.compress(start) + gzip.compress(block) * 90)
    else:
        (tmp_path / name).write_bytes(block)
        os.truncate(tmp_path / name, 10**9)
    assert "limit of 1,000,000 characters" in Shell(tmp_path, CAPPED)("code", name, status=2).stderr


def test_coding_ten_times_the_notes_takes_no_more_memory(icd_hier):
    icd_hier("train", "frequency", "--corpus", ROOT / "examples/notes.csv", "--profile", "test", "--out", "model")
    measure = "import resource as r, subprocess as s, sys; s.run(sys.argv[1:], stdout=s.DEVNULL, check=True); print(r.getrusage(r.RUSAGE_CHILDREN).ru_maxrss)"
    peaks = []
    for notes in (10_000, 100_000):
        with (icd_hier.folder / "notes.csv").open("w") as file:
            file.writelines(["text\n", *(f"Note {i} {'of some length ' * 30}\n" for i in range(notes))])
        shell = Shell(icd_hier.folder, [sys.executable, "-c", measure])
        peaks.append(int(shell("code", "notes.csv", "--model", "model", "--format", "csv", "--top", 1).stdout))
    assert peaks[1] < 1.05 * peaks[0]
