#!/usr/bin/env python3
"""Rewrites cli/hot.ld, the list of the functions that a usual run executes. Usage: layout.py ONCELY

ONCELY is a release build with its symbols: cargo rustc --release --package oncely --bin oncely -- -C strip=none
It needs valgrind. A stale list costs some start-up time and memory, and nothing else.
"""

import http.server
import json
import os
import re
import subprocess
import sys
import tempfile
import threading
from collections import Counter
from pathlib import Path

ONCELY = str(Path(sys.argv[1]).resolve())
CALLS = [
    ("write", {"path": "a/b.txt", "content": "one\ntwo\n"}),
    ("read", {"path": "a/b.txt"}),
    ("edit", {"path": "a/b.txt", "edits": [{"oldText": "two", "newText": "2"}]}),
    ("bash", {"command": "seq 9000"}),
]
# Enough for the next process to read the journal ahead.
ROUNDS = 120
# What the runs below do not reach and most real ones do: TLS, HTTP/2 and the terminal.
WARM = ["rustls", "webpki", "ring", "h2", "reedline", "crossterm", "pulldown_cmark"]


class Model(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self):
        messages = json.loads(self.rfile.read(int(self.headers["content-length"])))["messages"]
        done = sum(message["role"] == "tool" for message in messages)
        name, arguments = CALLS[done % len(CALLS)]
        call = {"index": 0, "id": f"c{done}", "function": {"name": name, "arguments": json.dumps(arguments)}}
        delta, finish = ({"tool_calls": [call]}, "tool_calls") if done < ROUNDS * len(CALLS) else ({"content": "Done."}, "stop")
        chunk = {"choices": [{"index": 0, "delta": delta, "finish_reason": finish}], "usage": {"prompt_tokens": 9, "completion_tokens": 9}}
        body = f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n"
        self.wfile.write(f"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n{len(body):x}\r\n{body}\r\n0\r\n\r\n".encode())

    def log_message(self, *_):
        pass


def executed(root):
    model = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Model)
    threading.Thread(target=model.serve_forever, daemon=True).start()
    provider = {"api": "openai-completions", "baseUrl": f"http://127.0.0.1:{model.server_port}/v1", "apiKey": "none"}
    (root / "models.json").write_text(json.dumps({"providers": {"p": provider | {"models": [{"id": "m", "contextWindow": 10**8}]}}}))
    (root / "work").mkdir()
    (root / "work/AGENTS.md").write_text("Be brief.\n")
    trace = ["valgrind", "-q", "--tool=callgrind", "--demangle=no", f"--callgrind-out-file={root}/%p.calls"]
    for prompt in ["Go.", "More."]:
        subprocess.run([*trace, ONCELY, "--model", "p/m", "--session-id", "job", "-p", prompt], cwd=root / "work", check=True,
                       env={"PATH": os.environ["PATH"], "HOME": root, "ONCELY_HOME": root}, stdin=subprocess.DEVNULL)
    return {name for calls in root.glob("*.calls") for name in re.findall(r"^c?fn=\(\d+\) (_(?:ZN|R)[\w$.]+)", calls.read_text(), re.M)}


def any_build_of(symbol):
    """Without its hashes, which depend on the compiler, the features and where the source came from."""
    return re.sub(r"17h[0-9a-f]{16}E.*|\.\d+$", "", re.sub(r"Cs[0-9A-Za-z]{9,11}_", "Cs*_", symbol)) + "*"


def group(patterns):
    return "*(\n" + "".join(f".text*.{pattern}\n" for pattern in sorted(set(patterns))) + ")\n"


with tempfile.TemporaryDirectory() as scratch:
    hot = executed(Path(scratch))
symbols = [line.split() for line in subprocess.check_output(["nm", "--defined-only", ONCELY], text=True).splitlines()]
# Equal functions are merged, under any one of their names.
addresses = {address for address, _, symbol in symbols if symbol in hot}
hot |= {symbol for address, _, symbol in symbols if address in addresses}
instances = Counter(any_build_of(symbol) for *_, symbol in symbols)
generic = {symbol for symbol in hot if instances[any_build_of(symbol)] > 1}
# A generic function's other instances come second, in case that this build's hashes differ.
groups = [
    [*generic, *map(any_build_of, hot - generic)],
    map(any_build_of, generic),
    [pattern for crate in WARM for pattern in (f"_ZN{len(crate)}{crate}*", f"_ZN*LT${crate}..*")],
]
(Path(__file__).parent.parent / "cli/hot.ld").write_text(
    f"/* Written by fault-tests/layout.py. */\nSECTIONS {{ .text.hot : {{\n*(.text)\n{''.join(map(group, groups))}}} }} INSERT BEFORE .text;\n"
)
