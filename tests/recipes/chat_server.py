"""OpenAI's route for chat completions on loopback, in front of any function from a text to a reply."""

import json
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer


@contextmanager
def chat_server(reply_to: Callable[[str], str]) -> Iterator[str]:
    """Gives the base URL. A `PermissionError` becomes a refusal, as of an account without credit."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            try:
                message = {"role": "assistant", "content": reply_to(request["messages"][-1]["content"])}
                status, body = 200, {"model": request["model"], "choices": [{"index": 0, "message": message}]}
            except PermissionError as error:
                status, body = 403, {"error": {"message": str(error)}}
            self.send_response(status if self.path == "/v1/chat/completions" else 404)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def log_message(self, *_: object) -> None:
            pass

    class Server(HTTPServer):
        request_queue_size = 64

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1"
        finally:
            server.shutdown()
