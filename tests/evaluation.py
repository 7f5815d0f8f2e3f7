"""Fixtures and helpers of the evaluation tests."""

import base64
import io
import json
import os
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest import mock

import pytest
from PIL import Image

import eval as evaluation
from metrics.benchmarks.captions import Caption, Case
from metrics.benchmarks.references import Reference
from metrics.results.folder import summarise_items
from metrics.results.intervals import OVERALL
from runtime.chat.asks import Backend, Reply

METRICS = {metric.name: metric for metric in evaluation.METRICS}


def run(*words):
    """The command line, in this process."""
    with mock.patch.object(sys, "argv", ["eval.py", *map(str, words)]):
        evaluation.main()


def refusal(*words):
    with pytest.raises(SystemExit) as stop:
        run(*words)
    assert str(stop.value).startswith("error: ")
    return str(stop.value)


def any_loss():
    """For arithmetic on a few items, where a single unscored one is far over the limit."""
    return mock.patch("metrics.results.unscored.MOST_UNSCORED", 1)


def summary(folder):
    return json.loads((folder / "summary.json").read_text())


def overall(items, command):
    with any_loss():
        return summarise_items(items, METRICS[command].derived)[OVERALL]


def write(path, content):
    """A list as JSON Lines, a dict as JSON, and text as it is."""
    if isinstance(content, list):
        content = "".join(json.dumps(row) + "\n" for row in content)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content) if isinstance(content, dict) else content, encoding="utf-8")
    return path


def paint(path, colour="red"):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (48, 48), colour).save(path)
    return path


def change_weights(folder):
    """One bit of them, leaving the file's size and time as they were."""
    path = folder / "model.safetensors"
    status, data = path.stat(), bytearray(path.read_bytes())
    data[-4] ^= 1
    path.write_bytes(data)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def encoded(colour):
    Image.new("RGB", (48, 48), colour).save(buffer := io.BytesIO(), "PNG")
    return base64.b64encode(buffer.getvalue()).decode()


def tsv(*rows):
    return "".join("\t".join(map(str, row)) + "\n" for row in rows)


def coco(labels, captions=False):
    """An instances or a captions file, from each image's classes or captions."""
    images = [{"id": i, "file_name": name} for i, name in enumerate(labels, 1)]
    values = [(i, value) for i, own in enumerate(labels.values(), 1) for value in own]
    if captions:
        return {"images": images, "annotations": [{"image_id": i, "caption": text} for i, text in values]}
    classes = sorted({name for _, name in values})
    return {
        "images": images,
        "annotations": [{"image_id": i, "category_id": classes.index(name)} for i, name in values],
        "categories": [{"id": i, "name": name} for i, name in enumerate(classes)],
    }


def case(caption, name="a.png", dataset="set", **known):
    return Case(Caption(name, caption), Reference(dataset, name, Path(name), "here", **known))


class Scripted(Backend):
    """Stands in for `ChatModels`. `script(ask)` gives a `Reply`, its text or its JSON, checked as a model's is."""

    def __init__(self, script):
        self.script, self.asks = script, []

    def _write(self, asks):
        texts = [json.dumps(each) if isinstance(each, dict) else each for each in map(self.script, asks)]
        return [each if isinstance(each, Reply) else Reply(each) for each in texts]

    def ask(self, model, asks, label=""):
        self.asks += asks
        return self.answer(asks)

    def unload(self):
        pass


class Body(dict):
    """The whole of an endpoint's answer, with its status. `raw` is sent in place of its fields."""

    def __init__(self, status=200, raw=None, headers=None, **fields):
        super().__init__(fields)
        self.status, self.raw = status, raw
        self.headers = {"Retry-After-Ms": "1"} if headers is None else headers


def completion(content, finish_reason="stop", reasoning_tokens=0, **message):
    choice = {"index": 0, "finish_reason": finish_reason, "message": {"content": content} | message}
    return Body(choices=[choice], usage={"completion_tokens_details": {"reasoning_tokens": reasoning_tokens}})


class Endpoint(ThreadingHTTPServer):
    """A chat endpoint on loopback. `script(text, colour)` gives the reply, an HTTP status or a `Body`."""

    def __init__(self, script):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.script, self.requests, self.keys = script, [], set()
        self.delay, self.busy, self.most_busy, self.lock = 0, 0, 0, threading.Lock()
        self.model = f"judge@http://127.0.0.1:{self.server_port}/v1"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server, request = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        text, colour = request["messages"][0]["content"], None
        if isinstance(text, list):
            image = Image.open(io.BytesIO(base64.b64decode(text[0]["image_url"]["url"].partition(",")[2])))
            pixel = image.getpixel((0, 0))
            text, colour = text[1]["text"], ("red", "green", "blue")[pixel.index(max(pixel))]
        with server.lock:
            server.requests.append(request)
            server.keys.add(self.headers["Authorization"])
            server.busy += 1
            server.most_busy = max(server.most_busy, server.busy)
            reply = server.script(text, colour)
        time.sleep(server.delay)
        with server.lock:
            server.busy -= 1
        if isinstance(reply, int):
            reply = Body(reply, error={"message": f"refused {self.headers['Authorization']}"})
        elif not isinstance(reply, Body):
            reply = completion(json.dumps(reply) if isinstance(reply, dict) else reply)
        self.send_response(reply.status)
        self.send_header("Content-Type", "application/json")
        for header in reply.headers.items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write((json.dumps(reply) if reply.raw is None else reply.raw).encode())

    def log_message(self, *_):
        pass


def write_wordnet(folder):
    """A database in WordNet's format, without the lexnames file, as Debian ships it."""
    senses = {
        "noun": [["car", "auto"], ["sofa", "couch"], ["dog"], ["carpet"], ["man"], ["tree"]],
        "verb": [["sit"], ["wear"]],
        "adj": [["big", "large"]],
        "adv": [],
    }
    folder.mkdir(exist_ok=True)
    for part, groups in senses.items():
        data, index, letter = "", "", part[0]
        for words in groups:
            index += "".join(f"{word} {letter} 1 0 1 0 {len(data):08}\n" for word in words)
            lemmas = " ".join(f"{word} 0" for word in words)
            data += f"{len(data):08} 00 {letter} {len(words):02x} {lemmas} 000 | a sense\n"
        write(folder / f"data.{part}", data)
        write(folder / f"index.{part}", index)
        write(folder / f"{part}.exc", {"noun": "men man\n", "verb": "sitting sit\n"}.get(part, ""))
    return folder
