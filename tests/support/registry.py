"""A pull-only image registry that serves a folder: `registry.py FOLDER PORT`."""

import sys
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer


class Handler(SimpleHTTPRequestHandler):
    def guess_type(self, path):
        manifest = "application/vnd.docker.distribution.manifest.v2+json"
        return manifest if "/manifests/" in path else super().guess_type(path)


ThreadingHTTPServer(("127.0.0.1", int(sys.argv[2])), partial(Handler, directory=sys.argv[1])).serve_forever()
