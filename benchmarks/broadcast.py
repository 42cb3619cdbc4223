"""For monitor.py: a server extension that reads nothing, and sends every viewer the same text once a second.

It is about the least that any monitor with samples of our size can cost.
"""

from tornado.ioloop import PeriodicCallback
from tornado.websocket import WebSocketHandler

MESSAGE = b"x" * 4400  # a sample of 8 GPUs
viewers = set()


class Stream(WebSocketHandler):
    def open(self):
        viewers.add(self)

    def on_close(self):
        viewers.discard(self)


def send():
    for viewer in viewers:
        viewer.write_message(MESSAGE)


def _jupyter_server_extension_points():
    return [{"module": __name__}]


def _load_jupyter_server_extension(app):
    app.web_app.add_handlers(".*", [("/broadcast", Stream)])
    app.io_loop.add_callback(PeriodicCallback(send, 1000).start)
