#!/usr/bin/env python3
"""Times the commands that a single run does not cover. Usage: bench.py ONCELY STORE [RPI]

STORE is a large session, such as the one that `soak long --keep` leaves. Linux only.
"""

import fcntl
import http.server
import json
import os
import pty
import select
import shutil
import signal
import statistics
import struct
import subprocess
import sys
import tempfile
import termios
import threading
import time
from pathlib import Path

ONCELY, STORE, *RPI = [str(Path(argument).resolve()) for argument in sys.argv[1:]]
TOKENS = 1000


class Model(http.server.BaseHTTPRequestHandler):
    """Answers `touch N` with N commands in turn, `stream` with slow tokens, and anything else with one word."""

    def do_POST(self):
        messages = json.loads(self.rfile.read(int(self.headers["content-length"])))["messages"]
        prompt = json.dumps([message for message in messages if message["role"] == "user"][-1])
        done = sum(message["role"] == "tool" for message in messages)
        self.send_response(200)
        self.end_headers()
        if "touch" in prompt and done < int("".join(filter(str.isdigit, prompt))):
            function = {"name": "bash", "arguments": json.dumps({"command": f"echo {done} > changed"})}
            return self.chunk({"tool_calls": [{"index": 0, "id": f"c{done}", "function": function}]}, "tool_calls")
        for token in range(TOKENS if "stream" in prompt else 0):
            self.chunk({"content": f"word{token} "})
            time.sleep(0.001)
        self.chunk({"content": "THE-END"}, "stop")

    def chunk(self, delta, finish=None):
        self.wfile.write(f"data: {json.dumps({'choices': [{'index': 0, 'delta': delta, 'finish_reason': finish}]})}\n\n".encode())

    def log_message(self, *_):
        pass


def run(*arguments):
    """Milliseconds, at the median of three runs."""
    def once():
        began = time.perf_counter()
        subprocess.run([ONCELY, *arguments], stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, check=True)
        return 1000 * (time.perf_counter() - began)
    return statistics.median(once() for _ in range(3))


def peak_mib(*arguments):
    """Sampled, since a child's own maximum includes this interpreter's."""
    child, peak = subprocess.Popen([ONCELY, *arguments], stdout=subprocess.DEVNULL), 0
    while child.poll() is None:
        lines = Path(f"/proc/{child.pid}/status").read_text().splitlines()
        peak = next((int(line.split()[1]) / 1024 for line in lines if line.startswith("VmHWM")), peak)
        time.sleep(0.005)
    return peak


class Terminal:
    def __init__(self, *command):
        self.began = time.perf_counter()
        self.keys, device = pty.openpty()
        fcntl.ioctl(device, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
        self.child = subprocess.Popen(["setsid", "-c", *command], stdin=device, stdout=device, stderr=device)
        os.close(device)

    def until(self, text):
        seen = b""
        while text not in seen:
            assert select.select([self.keys], [], [], 20)[0], seen[-500:]
            fresh = os.read(self.keys, 1 << 16)
            os.write(self.keys, b"\x1b[24;1R" * fresh.count(b"\x1b[6n") + b"\x1b[?62c" * fresh.count(b"\x1b[c"))
            seen = seen[-100:] + fresh
        return 1000 * (time.perf_counter() - self.began)

    def press(self, keys, until):
        self.began = time.perf_counter()
        os.write(self.keys, keys)
        return self.until(until)

    def cpu_ms(self):
        return sum(int(path.read_text().split()[0]) for path in Path(f"/proc/{self.child.pid}/task").glob("*/schedstat")) / 1e6

    def close(self):
        self.child.send_signal(signal.SIGKILL)
        self.child.wait()
        os.close(self.keys)


def time_to_prompt(*command):
    """Until a key that was typed at the first output is drawn by the program."""
    def once():
        terminal = Terminal(*command)
        terminal.until(b"\x1b[?2004h")
        os.write(terminal.keys, "§".encode())
        millis = terminal.until("§".encode())
        terminal.close()
        return millis
    return statistics.median(once() for _ in range(15))


def typing_and_streaming(*flags):
    terminal = Terminal(ONCELY, *flags)
    terminal.until("m · ".encode())
    key = statistics.median(terminal.press(chr(0x4E00 + n).encode(), chr(0x4E00 + n).encode()) for n in range(30))
    terminal.press(b" stream\r", b"word10 ")
    before = terminal.cpu_ms()
    terminal.until(b"THE-END")
    token = (terminal.cpu_ms() - before) / (TOKENS - 10)
    terminal.close()
    return f"{key:.2f} ms a key, {token:.3f} ms of CPU a token"


def main(root):
    model = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Model)
    threading.Thread(target=model.serve_forever, daemon=True).start()
    home, work = root / "home", root / "work"
    home.mkdir()
    work.mkdir()
    os.chdir(work)
    os.environ.update(dict.fromkeys(["HOME", "ONCELY_HOME", "RPI_CODING_AGENT_DIR"], str(home)), TERM="xterm-256color")
    os.environ.update(dict.fromkeys(["RPI_OFFLINE", "RPI_DISABLE_UPDATE_CHECK"], "1"))
    provider = {"api": "openai-completions", "baseUrl": f"http://127.0.0.1:{model.server_port}/v1", "apiKey": "none"}
    (home / "models.json").write_text(json.dumps({"providers": {"p": provider | {"models": [{"id": "m", "contextWindow": 10**7}]}}}))

    for form in [[], ["--json"]]:
        print(f"audit {' '.join(form)}: {run('audit', STORE, *form):.0f} ms, {peak_mib('audit', STORE, *form):.0f} MiB")
    print(f"verify: {os.stat(STORE).st_blocks * 512 / 1000 / run('verify', STORE):.0f} MB/s")

    for program in [[ONCELY], *([rpi, "--offline", "--model", "p/m"] for rpi in RPI)]:
        print(f"prompt of {Path(program[0]).name}: {time_to_prompt(*program):.1f} ms")
    message = lambda n: {"role": ["user", "assistant"][n % 2], "content": f"message {n} " * 20, "stopReason": "stop"}
    entries = [{"type": "message", "id": str(n), "parentId": str(n - 1) if n else None, "message": message(n)} for n in range(5000)]
    (root / "long.jsonl").write_text("".join(json.dumps(line) + "\n" for line in [{"type": "session", "id": "long"}, *entries]))
    run("import", str(root / "long.jsonl"))
    print("new session:", typing_and_streaming())
    print("5,000 messages:", typing_and_streaming("--session", "long"))

    for number in range(50_000):
        (work / str(number // 50)).mkdir(exist_ok=True)
        (work / str(number // 50) / f"{number}.txt").write_text(f"{number}\n" * 100)
    first, more = run("--track", "-p", "touch 1"), run("--track", "-p", "touch 11")
    print(f"--track on 50,000 files: {first:.0f} ms for a run's first command, {(more - first) / 10:.0f} ms for each later one")

    run("--session-dir", str(root / "many"), "--session-id", "first", "-p", "Hello.")
    store = next((root / "many").glob("*/*.redb"))
    for number in range(9_999):
        for suffix in ["", ".head"]:
            shutil.copy2(f"{store}{suffix}", store.with_name(f"{number}.redb{suffix}"))
    print(f"sessions, 10,000: {run('sessions', '--session-dir', str(root / 'many')):.0f} ms")


with tempfile.TemporaryDirectory() as scratch:
    main(Path(scratch))
