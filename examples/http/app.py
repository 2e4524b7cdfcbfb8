"""Stands in for an app in any language: it takes a POST, and streams its answer."""

import json
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

ANSWERS = {"open": "We open at 9 on weekdays.", "park": "There is free parking behind the shop."}


class Chat(BaseHTTPRequestHandler):
    def do_POST(self):
        message = json.loads(self.rfile.read(int(self.headers["content-length"])))["message"]
        answer = next((text for word, text in ANSWERS.items() if word in message), "Sorry?")
        self.send_response(200)
        self.send_header("content-type", "text/event-stream")
        self.end_headers()
        for word in answer.split():
            self.wfile.write(f"data: {json.dumps({'delta': word + ' '})}\n\n".encode())


if __name__ == "__main__":
    ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1])), Chat).serve_forever()
