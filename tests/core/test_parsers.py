"""The source extractor and the message reader, on clean, messy and hostile input."""

import ast
import contextlib
import json
import socket
import struct

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from kbench import wire
from kbench.device import Layout
from kbench.formats import files, replies
from kbench.judge import form
from kbench.judge.failure import Failed
from kbench.schema import text

CODE = "import torch\n\nclass ModelNew(torch.nn.Module):\n  def f(self, x):\n    return x\n"
FENCE = "```"
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(), inner, max_size=4),
    max_leaves=12,
)


def same_program(a, b):
    return ast.dump(ast.parse(a)) == ast.dump(ast.parse(b))


@pytest.mark.parametrize(
    "submitted",
    [
        CODE,
        CODE + FENCE,
        f"{FENCE}python\n{CODE}",
        f"{FENCE}\n{CODE}{FENCE}\nThat's it.",
        f"{CODE}{FENCE}\n\nThis kernel doesn't need shared memory.",
        f"Here's my try:\n{FENCE}cuda\nint x;\n{FENCE}\n{FENCE}python\n{CODE}{FENCE}\nIt's fast!",
        f"<think>\n{FENCE}py\nclass ModelNew: pass\n{FENCE}\n</think>\n{FENCE}py\n{CODE}{FENCE}",
        f"{FENCE}python\n{CODE}{FENCE}\nUse it so:\n{FENCE}python\nmodel = ModelNew()\n{FENCE}",
        "1. The code:\n" + "".join(f"   {line}\n" for line in ["~~~", *CODE.split("\n"), "~~~"]),
        f"First:\n{FENCE}python\nimport torch\n{FENCE}\nThen:\n{FENCE}python\n{CODE[13:]}{FENCE}",
    ],
)
def test_the_code_is_found_and_keeps_its_lines(submitted):
    code = replies.extract(submitted)
    assert same_program(code, CODE)
    for kept, original in zip(code.split("\n"), submitted.split("\n"), strict=False):
        assert kept in original


def test_a_fence_inside_a_docstring_is_no_fence():
    code = f'"""Usage:\n{FENCE}\nModelNew()\n{FENCE}\n"""\n{CODE}'
    assert replies.extract(code) == code
    assert same_program(replies.extract(f"Look:\n{FENCE}python\n{code}{FENCE}\n"), code)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_any_encoding_and_line_end_reads_alike(encoding, ending, tmp_path):
    code = f"# 5 µs\n{CODE}"
    (tmp_path / "s.py").write_bytes(code.replace("\n", ending).encode(encoding))
    assert files.read(tmp_path / "s.py", "solution") == code


@pytest.mark.parametrize(
    ("submitted", "code", "line"),
    [
        (CODE.replace("x):", "x)"), "syntax_error", 4),
        (f"It's this:\n{FENCE}python\n{CODE.replace('x):', 'x)')}{FENCE}", "syntax_error", 6),
        (f"{CODE}return 1", "syntax_error", 6),
        (f"{CODE}\0", "syntax_error", 6),
        (CODE.replace("ModelNew", "Fast"), "no_model_new", 3),
        ("", "no_model_new", None),
        ("x = " + "-" * 100_000 + "1", "syntax_error", None),
        ("#" * (replies.MAX_SOURCE_BYTES + 1), "source_too_large", None),
    ],
    ids=range(8),
)
def test_a_bad_source_names_its_fault_and_line(submitted, code, line):
    with pytest.raises(replies.BadSource) as caught:
        replies.extract(submitted)
    assert (caught.value.code, caught.value.line) == (code, line)


lines = st.sampled_from([*CODE.split("\n"), FENCE, f"{FENCE}python", "  ~~~", '"""', "(", "It's"])


@settings(max_examples=400)
@given(st.lists(lines | st.text(max_size=8), max_size=14))
def test_any_text_gives_python_or_a_clear_refusal(parts):
    try:
        code = replies.extract(text.normalise("\n".join(parts)))
    except replies.BadSource as refusal:
        assert refusal.message and refusal.hint
    else:
        assert "ModelNew" in ast.dump(ast.parse(code))


@given(st.text(st.characters()))
def test_printable_text_holds_no_control_code(hostile):
    shown = text.printable(f"\x1b[2J\x9b{hostile}")
    assert all(c in "\n\t" or not (c < " " or "\x7f" <= c <= "\x9f") for c in shown)
    shown.encode()


def received(data):
    ours, theirs = socket.socketpair()
    with ours:
        with theirs:
            theirs.sendall(data)
        return wire.Channel(ours).receive(timeout=5)


@given(st.dictionaries(st.text(), values, max_size=4))
def test_a_message_arrives_as_sent(message):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        wire.Channel(theirs).send(message)
        assert wire.Channel(ours).receive(timeout=5) == message


@settings(max_examples=400)
@given(st.binary(max_size=40) | st.text('[]{}"\\:,1e-', max_size=80).map(str.encode), st.booleans())
def test_any_bytes_give_a_message_or_a_refusal(data, framed):
    with contextlib.suppress(wire.Malformed, wire.Closed):
        assert isinstance(received(struct.pack("<I", len(data)) * framed + data), dict)


@pytest.mark.parametrize(
    "payload",
    [b'{"a":' + b"[" * 100_000, b'{"a":' + b"9" * 100_000 + b"}", b"[]", b"\xff"],
    ids=range(4),
)
def test_deep_and_odd_messages_are_refused(payload):
    with pytest.raises(wire.Malformed):
        wire.parse(payload)


def test_brackets_in_strings_are_no_nesting():
    message = {"source": '\\"' + "{[" * 1000}
    assert wire.parse(json.dumps(message).encode()) == message


def test_an_oversized_message_is_refused_before_it_is_read():
    with pytest.raises(wire.Malformed, match="above the limit"):
        received(struct.pack("<I", wire.MAX_MESSAGE_BYTES + 1))


numbers = st.lists(st.integers(-1, 3) | values, max_size=2)
layouts = st.tuples(st.just("float32") | values, numbers, numbers, st.integers(-4, 8)).map(list)
leaves = st.fixed_dictionaries(
    {}, optional={"name": values, "other": values, "layout": layouts | values}
)


@settings(max_examples=150)
@given(st.lists(leaves, max_size=2) | values)
def test_any_claim_of_outputs_is_the_right_form_or_refused(claim):
    with contextlib.suppress(ValueError, Failed):
        (leaf,) = form.read(claim, {"output": torch.zeros(2)})
        assert leaf.layout == Layout("float32", (2,), leaf.layout.strides, leaf.layout.offset)
