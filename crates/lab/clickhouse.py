"""ClickHouse's engine, behind as much of its HTTP interface as a node uses.

While the file `lose-reply` exists, the next insert is carried out but not acknowledged.
"""

import re
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

from chdb.session import Session

ENGINE = Session("clickhouse")
LOSE_REPLY = Path("lose-reply")


def execute(settings: dict[str, str], body: bytes) -> bytes:
    insert = settings.pop("query", None)
    settings.pop("wait_end_of_query", None)
    # The engine has one session, where a server keeps a setting to its request.
    settings.setdefault("insert_deduplication_token", "")
    for name, value in settings.items():
        ENGINE.query(f"SET {name} = '{value}'")
    if insert is None:
        statement, _, output = body.decode().partition(" FORMAT ")
        return ENGINE.query(statement, output or "TabSeparated").bytes()
    statement, _, given = insert.partition(" FORMAT ")
    with ENGINE.send_insert(statement, given) as stream:
        stream.append(body)
        stream.finish()
    if LOSE_REPLY.exists():
        LOSE_REPLY.unlink()
        raise TimeoutError("the reply was lost")
    return b""


class Handler(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers["Content-Length"]))
        try:
            if self.headers["X-ClickHouse-Key"] != "s3cret":
                raise PermissionError("AUTHENTICATION_FAILED")
            status, reply = 200, execute(dict(parse_qsl(urlsplit(self.path).query)), body)
        except Exception as error:  # noqa: BLE001 - the client is told, as by the server
            status, reply = 500, str(error).encode()
        self.send_response(status)
        if status != 200 and (code := re.match(rb"Code: (\d+)", reply)):
            self.send_header("X-ClickHouse-Exception-Code", code[1].decode())
        self.send_header("Content-Length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)


HTTPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
