import http.server
import threading

from spotsweep_worker.notice import Notice, metadata_url


def test_only_a_notice_counts_and_an_expired_token_is_replaced():
    statuses, tokens = iter([404, 500, 401, 200]), []

    class Metadata(http.server.BaseHTTPRequestHandler):
        def do_PUT(self):
            tokens.append(f"token{len(tokens)}")
            self.send_response(200)
            self.end_headers()
            self.wfile.write(tokens[-1].encode())

        def do_GET(self):
            self.send_response(next(statuses) if self.headers["X-aws-ec2-metadata-token"] == tokens[-1] else 403)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Metadata) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        notice = Notice(f"http://127.0.0.1:{server.server_port}")
        assert ([notice.is_given() for _ in range(4)], len(tokens)) == ([False, False, False, True], 2)
        server.shutdown()
    assert not notice.is_given()


def test_the_real_address_is_not_asked_where_metadata_is_disabled():
    assert metadata_url() is None
