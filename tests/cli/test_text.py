"""`shapband text`, with a function, a real classifier and a small server on loopback."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from truth import brute_force

import shapband

KEY = "sk-test-0123456789"


def values():
    return pd.read_csv("out.csv").value.to_numpy()


@pytest.fixture
def functions(command):
    Path("model.py").write_text(
        "def liking(texts):\n"
        "    return [('good' in text) * (1 - 2 * ('not' in text)) + text.count('_') for text in texts]\n"
        "def length(target, answer):\n"
        "    return len(answer.split())\n"
    )


def test_a_function(command, functions):
    assert "good" in command("text model.py:liking 'not very good' --out out.csv").out
    np.testing.assert_allclose(values(), [-1, 0, 0], atol=1e-12)
    command("text model.py:liking 'not very good' --span 'very good' --mask _ --out out.csv")
    np.testing.assert_allclose(values(), [-2])
    Path("review.txt").write_text("\ufeffIt is good. 很好。\n", encoding="utf-8")
    assert "raises" in command("text model.py:liking --file review.txt --unit sentence --top-k 1 --out out.csv").out
    assert list(pd.read_csv("out.csv").feature) == ["It is good."]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("model.py:liking", "in one way"),
        ("model.py:liking good --file model.py", "in one way"),
        ("model.py:liking --file none.txt", "none.txt: No such file"),
        ("model.py:liking --messages model.py", "is not JSON"),
        ("model.py:liking --messages chat.json --out chat.json", "would overwrite the input"),
        ("model.py good", "model.py:predict"),
        ("name good --endpoint 127.0.0.1", "whole URL"),
    ],
)
def test_errors(command, functions, arguments, message):
    Path("chat.json").write_text('[{"role": "user", "content": "good"}]')
    assert message in command(f"text {arguments}", code=1).err


def test_a_classifier_by_name(command):
    from transformers import pipeline

    name, words = "distilbert/distilbert-base-uncased-finetuned-sst-2-english", np.array(["not", "bad", "really"])
    command(f"text {name} 'not bad really' --output NEGATIVE --scale prediction --out out.csv")
    classify = pipeline("text-classification", name, top_k=None)

    def game(masks):
        answers = classify([" ".join(words[mask]) for mask in masks])
        return [next(one["score"] for one in answer if one["label"] == "NEGATIVE") for answer in answers]

    np.testing.assert_allclose(values(), brute_force(game, 3), atol=1e-4)


class Parrot(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append((self.headers["Authorization"], body))
        said = {"choices": [{"message": {"content": "You said " + body["messages"][-1]["content"]}}]}
        content = json.dumps(said if body["model"] == "parrot" else {"error": self.headers["Authorization"]}).encode()
        self.send_response(200 if body["model"] == "parrot" else 401)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", len(content))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass


def test_an_endpoint(command, functions, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    chat = [{"role": "system", "content": "Repeat."}, {"role": "user", "content": "one two three"}]
    Path("chat.json").write_text(json.dumps(chat))
    with HTTPServer(("127.0.0.1", 0), Parrot) as server:
        server.requests = []
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        rest = f"--endpoint http://127.0.0.1:{server.server_port}/v1 --messages chat.json --score model.py:length"
        command(f"text parrot {rest} --request seed=7 --archive paid.db --out out.csv")
        refused = command(f"text other {rest}", code=1).err
        assert "OPENAI_API_KEY" in command(f"text parrot {rest.replace('//', '//me:secret@')}", code=1).err
        server.shutdown()
    np.testing.assert_allclose(values(), [1, 1, 1])
    assert {key for key, _ in server.requests} == {f"Bearer {KEY}"}
    assert server.requests[0][1]["seed"] == 7 and server.requests[0][1]["messages"] == chat
    assert "401" in refused and KEY not in refused and KEY.encode() not in Path("paid.db").read_bytes()


@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        ("texts.txt", "not good\n\nvery, good\n", ""),
        ("texts.json", '["not good", "very, good"]', ""),
        ("texts.jsonl", '"not good"\n"very, good"\n', ""),
        ("texts.jsonl", '{"k": 0, "review": "not good"}\n{"k": 1, "review": "very, good"}\n', "--column review"),
        ("texts.csv", 'review\nnot good\n"very, good"\n', ""),
        ("texts.csv", 'stars,key,review\n1,0,not good\n5,1,"very, good"\n', "--column review --id key"),
        ("texts.csv", 'Stars, KEY, Review\n1, 0, not good\n5, 1, "very, good"\n', "--column review --id key"),
        ("texts.csv", "1;not good\n5;very, good\n", "--column x1 --header 0"),
    ],
)
def test_a_file_of_texts(command, functions, name, content, options):
    Path(name).write_text(content)
    assert "for 2 texts" in command(f"text model.py:liking --texts {name} {options} --out out.csv").out
    np.testing.assert_allclose(values(), [-1, 0, 0, 1], atol=1e-12)
    assert pd.read_csv("out.csv").row.tolist() == [0, 0, 1, 1]


def test_blank_texts_other_encodings_and_separators_inside_one_column(command, functions):
    Path("texts.csv").write_text("review\nnot good\ncafé; good\ngood\n", "cp1252")
    assert "--encoding" in command("text model.py:liking --texts texts.csv", code=1).err
    command("text model.py:liking --texts texts.csv --encoding cp1252 --out out.csv")
    assert pd.read_csv("out.csv").feature.tolist() == ["not", "good", "café;", "good", "good"]
    Path("texts.csv").write_text("key,review\na,good\nb,\nc,not good\n")
    assert "left out: 'b'" in command("text model.py:liking --texts texts.csv --id key --out out.csv").err
    assert pd.read_csv("out.csv").row.tolist() == ["a", "c", "c"]
    assert "--column: there is no 'text'" in command("text model.py:liking --texts texts.csv --column text", 1).err


def test_pairs_and_the_other_forms_of_a_data_sets_answer(command):
    Path("model.py").write_text(
        "def overlap(pairs):\n    return [len({*a.split()} & {*b.split()}) for a, b in pairs]\n"
    )
    command("text model.py:overlap 'red fox' --pair 'a fox' --out out.csv")
    np.testing.assert_allclose(values(), [0, 0.5, 0, 0.5], atol=1e-12)
    Path("pairs.csv").write_text("key,query,passage\nq1,red fox,a fox\nq2,hen,hen\n")
    line = "text model.py:overlap --texts pairs.csv --column query --column passage --id key"
    for out in ("out.shapband", "out.html", "out.parquet --top-k 2"):
        command(f"{line} --out {out}")
    assert [result.row_labels for result in shapband.load("out.shapband")] == ["q1", "q2"]
    assert shapband.lookup("out.parquet", "q2").feature.tolist() == ["hen", "hen"]
    assert "'key', 'query', 'passage'" in command("text model.py:overlap --texts pairs.csv", code=1).err
