"""What the end-to-end tests share. The checks of each module are in its notebook."""

import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pandas as pd
import pytest

ROOT = Path(__file__).parent.parent
os.environ["ICD_HIER_HOME"] = str(ROOT / "tests/absent")  # test the release that ships, whatever the user has installed


class Shell:
    """Runs `icd-hier` as a user would, in a folder of its own."""

    def __init__(self, folder, launcher=()):
        self.folder, self.launcher = folder, launcher
        self.environment = {key: value for key, value in os.environ.items() if key != "ICD_HIER_RUNS"}

    def start(self, *arguments, **environment):
        command = [*self.launcher, Path(sys.executable).with_name("icd-hier"), *map(str, arguments)]
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        return subprocess.Popen(command, cwd=self.folder, env=self.environment | environment, text=True, **pipes)

    def __call__(self, *arguments, status=0, stdin="", **environment):
        process = self.start(*arguments, **environment)
        out, err = process.communicate(stdin)
        assert process.returncode == status, err
        return subprocess.CompletedProcess(arguments, status, out, err)


@pytest.fixture
def icd_hier(tmp_path):
    return Shell(tmp_path)


@pytest.fixture
def open_data():
    """Find a file of open data, or skip the test."""

    def find(name):
        path = Path(os.environ.get("ICD_HIER_DATA") or ROOT.parent / "shared/data").resolve() / name
        if not path.exists():
            pytest.skip(f"{name} is not in the folder that ICD_HIER_DATA names")
        return path

    return find


def write_table(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    pd.DataFrame(rows).to_csv(path, index=False)


def write_summaries(folder, admissions):
    """MIMIC-IV-Note's table, from (subject_id, hadm_id, text) triples."""
    rows = [
        {
            "note_id": f"{patient}-DS-{admission}",
            "subject_id": patient,
            "hadm_id": admission,
            "note_type": "DS",
            "note_seq": 1,
            "charttime": "2150-01-01 00:00:00",
            "storetime": "",
            "text": f"Name:  ___\n\n{text}",
        }
        for patient, admission, text in admissions
    ]
    write_table(folder / "mimic-iv-note/2.2/note/discharge.csv.gz", rows)


def write_mimic(folder, notes):
    """A folder in MIMIC-IV's layout, from the notes of a corpus."""
    write_summaries(folder, notes[["patient_id", "note_id", "text"]].to_numpy())
    rows = [
        {
            "subject_id": note.patient_id,
            "hadm_id": note.note_id,
            "seq_num": place,
            "icd_code": code.replace(".", ""),
            "icd_version": 10,
        }
        for note in notes.itertuples()
        for place, code in enumerate(note.codes, start=1)
    ]
    write_table(folder / "mimiciv/2.2/hosp/diagnoses_icd.csv.gz", rows)
    return folder


class FakeLlm(ThreadingHTTPServer):
    """An OpenAI-compatible server on this machine.

    `answer` takes a request's document, and may give a status and headers too. `respond` takes the whole request.
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url, self.asked, self.answer = f"http://127.0.0.1:{self.server_port}/v1", [], self.first_words
        self.requests = []  # the path, headers and body of each

    def respond(self, request):
        return self.answer(json.loads(request["messages"][-1]["content"]))

    @staticmethod
    def first_words(document):
        entry = {"quotes": [" ".join(document["note"].split()[:2])], "replacement": None, "reason": "It says so."}
        return completion({code["code"]: entry for code in document["codes"]})

    def handle_error(self, request, address):
        """A client that was killed is no news."""


def completion(content, **choice):
    text = content if isinstance(content, str) else json.dumps(content)
    return {"choices": [{"message": {"content": text}, "finish_reason": "stop", **choice}]}


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.reply({"data": [{"id": "fake"}]})

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.asked.append(json.loads(request["messages"][-1]["content"])["note"])
        self.server.requests.append((self.path, self.headers, request))
        answer = self.server.respond(request)
        self.reply(*answer) if isinstance(answer, tuple) else self.reply(answer)

    def reply(self, body, status=200, headers=()):
        if status:  # 0 drops the line
            self.send_response(status)
            for name, value in dict(headers).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def llm():
    with FakeLlm() as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        yield server
        server.shutdown()
