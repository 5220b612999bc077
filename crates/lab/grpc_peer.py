"""Both ends of gRPC: `grpc_peer.py LISTEN SITE CA` serves on LISTEN, and calls itself by SITE."""

import queue
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc


def unary(request: bytes, context: grpc.ServicerContext) -> bytes:
    if request == b"fail":
        context.abort(grpc.StatusCode.NOT_FOUND, "no such thing")
    context.set_trailing_metadata([("checksum", "42")])
    return request[::-1]


def chat(requests: Iterator[bytes], _: grpc.ServicerContext) -> Iterator[bytes]:
    for request in requests:
        if request == b"bye":
            return
        yield request


def main(listen: str, site: str, ca: str) -> None:
    handlers = {
        "Unary": grpc.unary_unary_rpc_method_handler(unary),
        "Chat": grpc.stream_stream_rpc_method_handler(chat),
    }
    server = grpc.server(
        ThreadPoolExecutor(4), [grpc.method_handlers_generic_handler("Lab", handlers)]
    )
    server.add_insecure_port(listen)
    server.start()
    channel = grpc.secure_channel(site, grpc.ssl_channel_credentials(Path(ca).read_bytes()))

    large = bytes(range(256)) * 8192
    answer, call = channel.unary_unary("/Lab/Unary").with_call(large, timeout=30)
    print(answer == large[::-1], dict(call.trailing_metadata()))
    for method in ("Unary", "Missing"):
        print(channel.unary_unary(f"/Lab/{method}").future(b"fail", timeout=30).code().name)

    words: queue.Queue[bytes | None] = queue.Queue()
    answers = channel.stream_stream("/Lab/Chat")(iter(words.get, None), timeout=30)
    for word in (b"one", b"two"):
        words.put(word)
        print(next(answers).decode())
    words.put(b"bye")
    print(list(answers), answers.code().name)
    words.put(None)
    server.stop(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
