"""Headless Chromium, kept off the network."""

import functools
import http.server
import json
import os
import queue
import signal
import subprocess
import threading


def chromium_command(profile):
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
    flags += ["--disable-component-update", "--disable-sync", f"--user-data-dir={profile}"]
    return ["chromium", *flags, *["--no-sandbox"] * (os.geteuid() == 0)]  # it does not start as root otherwise


def posted_by(site, page, profile):
    """Serve a folder, open one of its pages, and return the JSON that the page posts."""
    posts = queue.SimpleQueue()

    class Handler(http.server.SimpleHTTPRequestHandler):
        def do_POST(self):
            posts.put(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(204)
            self.end_headers()

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=site)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        command = [*chromium_command(profile), f"http://127.0.0.1:{server.server_port}/{page}"]
        with subprocess.Popen(command, process_group=0) as browser:
            try:
                return posts.get(timeout=300)
            finally:
                os.killpg(browser.pid, signal.SIGKILL)
                server.shutdown()
