# Two replicas behind one URL. `rota service wait hello` prints it, and `rota service token hello` its token.
name: hello
version: v1
type: service
service:
  compute: runnable-default
  replicas: 2
  resources:
    requests: {cpu: 250m, memory: 256Mi}
  ingress: {path: /hello, stripPath: true}
  health: {path: /}
  # On some pools, others can reach $PORT too, so it answers only those who have the proxy's token.
  run: |
    exec python3 - <<'END'
    import http.server, os

    class Hello(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            if self.headers["Authorization"] != "Bearer " + os.environ["ROTA_PROXY_TOKEN"]:
                return self.send_error(401)
            self.send_response(200)
            self.end_headers()
            self.wfile.write(f"Hello from run {os.environ['ROTA_RUN_ID']}\n".encode())

    http.server.ThreadingHTTPServer(("127.0.0.1", int(os.environ["PORT"])), Hello).serve_forever()
    END
