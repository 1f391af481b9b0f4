import pytest
from hypothesis import given
from hypothesis import strategies as st
from kbench.errors import UsageError
from kbench.frontends.server.guard import Access
from starlette.datastructures import Headers

TOKEN = "t" * 16


def status(access, **headers):
    raw = [(key.encode(), value.encode()) for key, value in headers.items()]
    return (access.refusal("/v1/jobs", Headers(raw=raw)) or [200])[0]


@pytest.mark.parametrize(
    "fields",
    [{"host": "0.0.0.0"}, {"host": ""}, {"host": "::"}, {"names": ("gpu.test",)}, {"token": "t"}],
)
def test_all_but_loopback_needs_a_real_token(fields):
    with pytest.raises(UsageError, match="KBENCH_TOKEN"):
        Access(**fields)


@pytest.mark.parametrize(
    ("headers", "expected"),
    [
        ({"host": "localhost:1"}, 200),
        ({"host": "[::1]:1"}, 200),
        ({"host": "127.0.0.1:1", "origin": "http://127.0.0.1:1"}, 200),
        ({"host": "127.0.0.1:1", "origin": "http://127.0.0.1:2"}, 403),
        ({"host": "127.0.0.1:1", "origin": "null"}, 403),
        ({"host": "localhost.a.test"}, 421),
        ({"host": "127.0.0.1.a.test"}, 421),
        ({}, 421),
    ],
)
def test_without_a_token(headers, expected):
    assert status(Access(), **headers) == expected


def test_with_a_token():
    access, bearer = Access("0.0.0.0", TOKEN, ("GPU.test",)), f"Bearer {TOKEN}"
    hosts = ("gpu.test:1", "192.0.2.1", "other.test")
    assert [status(access, host=host, authorization=bearer) for host in hosts] == [200, 200, 421]
    assert TOKEN not in repr(access)


@pytest.mark.parametrize("near", [TOKEN[:-1], f"{TOKEN}t", f"{TOKEN[:-1]}x", TOKEN.upper(), ""])
def test_nearly_the_token_is_not_the_token(near):
    assert status(Access(token=TOKEN), host="localhost", authorization=f"Bearer {near}") == 401


@given(st.text() | st.just("localhost"), st.text().map("Bearer {}".format) | st.text())
def test_no_other_headers_get_in(host, authorization):
    assert status(Access(token=TOKEN), host=host, authorization=authorization) in (401, 421)
