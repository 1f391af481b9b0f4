"""Everything that reads what a solution wrote: C++, Python, requests, logs and libraries."""

import re
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st
from kbench.build import BuildResult, BuildSpec, diagnostics, predict, resources
from kbench.build.elf import Library
from kbench.build.fast import registry
from kbench.build.fast.cxx.light import lighten
from kbench.build.fast.cxx.outline import outline
from kbench.build.fast.cxx.source import Source
from kbench.build.fast.cxx.split import Split
from kbench.build.fast.cxx.tokens import Unreadable, tokenize
from kbench.build.machine import machine
from kbench.build.spec import inline_spec

CUDA = """#include <torch/extension.h>
#define GO(n) k<n> <<< 1, 2 >>> (p, 1)
namespace { struct S : B<int> { S() : a{1} {} __device__ int operator()(int v) { return v; } }; }
__constant__ float c[2] = {1, 2};
template <int N = 1> __global__ void k(float* p, int n = 2) { p[0] = c[N]; /* } */ }
void f(torch::Tensor x) { float* p = x.data_ptr<float>(); GO(3); ::k<1><<<1, 2>>>(p); g(c, "}"); }
"""
PIECES = [token.text + "\n" * (token.kind == "directive") for token in tokenize(CUDA)]
NO_CODE = re.compile(r"(\s|\\\n|//(\\\n|.)*|/\*(?s:.*))*")
ORDINARY = inline_spec("m", "int f();\nint g();", "int h;", functions=["f"])


@given(st.text(st.sampled_from("ab1 \n\"'\\/*#R()<>:."), max_size=60))
def test_tokens_are_ordered_slices_of_the_text_that_leave_out_only_comments(text):
    end = 0
    for token in tokenize(text):
        assert token.start >= end and text[token.start : token.end] == token.text != ""
        assert NO_CODE.fullmatch(text, end, token.start)
        end = token.end
    assert NO_CODE.fullmatch(text, end)


@given(
    st.lists(
        st.tuples(st.integers(0, len(PIECES) - 1), st.sampled_from([""] * 50 + PIECES)), max_size=3
    )
)
def test_damaged_cuda_is_refused_or_split_with_its_lines_in_place(changes):
    pieces = PIECES.copy()
    for index, piece in changes:
        pieces[index] = piece
    text = " ".join(pieces)
    with suppress(Unreadable):
        split = Split(Source(text), 0)
        assert split.host.text.count("\n") == text.count("\n")
        assert "kbench_instantiate" in split.device().text


def test_each_half_gets_only_its_own_code():
    split = Split(Source(CUDA), 0)
    assert "torch" not in split.device().text and "c[N]" in split.device().text
    assert "<<<" not in split.host.text and "c[N]" not in split.host.text
    assert [variable.path for variable in split.variables] == [("c",)]


@pytest.mark.parametrize(
    "text",
    [
        "__global__ void k() {} void f() { k(); }",
        "void g() {} void f() { g<<<1, 1>>>(); }",
        "#define REST int a, int b\n__global__ void k(int c, REST) {}",
        "__global__ void k(int) {}",
        "#define K(n) __global__ void n() {}\nK(a)",
        "#ifdef __CUDACC__\n#endif",
        "void f() { thrust::sort(a, b); }",
    ],
)
def test_what_a_split_could_get_wrong_is_not_split(text):
    with pytest.raises(Unreadable):
        Split(Source(text), 0)


@pytest.mark.parametrize(
    "text",
    [
        "#include <torch/types.h>\nauto x = torch::ones({1}, at::requires_grad(true));",
        "#include <torch/types.h>\nauto x = torch::ones({1}, torch::requires_grad());",
        "#include <torch/types.h>\nPYBIND11_MODULE(a, m) {}",
        "#include <ATen/ATen.h>\ntorch::Tensor x;",
        "#define N 1\n#include <torch/extension.h>",
    ],
)
def test_what_the_light_header_would_change_does_not_get_it(text):
    with pytest.raises(Unreadable):
        lighten(Source(text), machine().is_operator)


def test_outlining_moves_only_bodies_that_callers_do_not_need():
    kept = "template <class T> T t() { return 1; } constexpr int c() { return 2; }"
    text = f'# 1 "/a/x.h"\n{kept} struct S {{ S() : a{{1}} {{}} int m(); int a; }};'
    result = outline(text + " inline int S::m() { return 3; }", ("/a",))
    assert result.header == f'# 1 "/a/x.h"\n{kept} struct S {{ S() ; int m(); int a; }}; '
    assert result.definitions.count("((used))") == 2


@pytest.mark.parametrize(
    "source",
    [
        "A = 'int '\nA += 'f();'\ntry:\n"
        "  load_inline('m', [A, 'int g();'], 'int h;', functions='f')\nexcept E: pass",
        "def make(n, s):\n  return x.load_inline(name=n, cpp_sources=s, "
        "cuda_sources='int h;', functions=['f'], verbose=v())\n"
        "make('m', s='\\n'.join([f'int {\"f\"}();', 'int %s();' % 'g']))",
        "from x import load_inline as go\nclass M:\n  S = 'int f();\\nint X();'.replace('X', 'g')\n"
        "  def __init__(self):\n    self.c = 'int {};'.format('h')\n"
        "    go('m', self.S, self.c, **dict(functions=['f'], extra_ldflags=['']))",
    ],
)
def test_a_build_is_foreseen(source):
    assert predict(source) == [ORDINARY]


@pytest.mark.parametrize(
    "source",
    [
        "s = 'ab'\n" + "s = s + s\n" * 99,
        "s = ['ab']\n" + "s = [s, s]\n" * 99,
        "s = 'a' * 10**12",
        "s = f'{1:>99999999999}'",
        "s = '%99999999999d' % 1",
        "s = 'aaaaaaaaaa'\n" + "s = s.replace('a', s)\n" * 9,
        "def f():\n" + "  f()\n" * 999 + "f()",
        "s = " + "-" * 99999 + "1",
        "s = open('file').read()",
    ],
    ids=lambda source: source[:20],
)
def test_prediction_gives_up_on_what_is_huge_or_unknown(source):
    assert predict(source + "\nload_inline('m', s)") == []


EXPRESSIONS = st.recursive(
    st.sampled_from(["'a'", "'%s{}'", "2", "None", "x", "[]", "{}", "b'c'"]),
    lambda inner: st.builds(
        str.format,
        st.sampled_from(
            [
                "({} + {})",
                "({} % {})",
                "[{}, *{}]",
                "({})[{}]",
                "({}).join({})",
                "({}).format({})",
                "({}).replace({})",
                "{{{}: {}}}",
            ]
        ),
        inner,
        inner,
    ),
    max_leaves=5,
)


@pytest.mark.filterwarnings("ignore::SyntaxWarning")
@given(EXPRESSIONS)
def test_a_prediction_is_what_python_would_pass(expression):
    source = f"load_inline('m', {expression})"
    for spec in predict(f"x = 'y'\n{source}"):
        assert spec == eval(source, {"load_inline": inline_spec, "x": "y"})


TEXTS = st.recursive(
    st.sampled_from(["'a-a'", "' b '", "x", "f'{x}{2}'"]),
    lambda inner: st.builds(
        str.format,
        st.sampled_from(
            [
                "({} + {})",
                "('%s;%s' % ({}, {}))",
                "'a'.join([{}, {}])",
                "'{{1}}{{0}}'.format({}, {})",
                "{}.replace('a', {}).strip()",
                "[{}, {}][-1].upper()",
            ]
        ),
        inner,
        inner,
    ),
    max_leaves=5,
)


@given(TEXTS)
def test_text_that_needs_no_running_is_always_predicted(expression):
    source = f"load_inline('m', {expression})"
    assert predict(f"x = 'y'\n{source}") == [eval(source, {"load_inline": inline_spec, "x": "y"})]


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(st.sampled_from("a./\0\ud800"), max_size=4),
    lambda inner: (
        st.lists(inner, max_size=2) | st.fixed_dictionaries({"name": inner, "text": inner})
    ),
    max_leaves=4,
)


@given(st.sampled_from([*ORDINARY.to_json(), "other"]), JSON)
def test_a_request_is_valid_or_a_value_error(field, value):
    with suppress(ValueError):
        spec = BuildSpec.from_json(ORDINARY.to_json() | {field: value})
        assert BuildSpec.from_json(spec.to_json()).identity == spec.identity


@given(
    st.sampled_from(["functions", "cflags", "cuda_cflags", "ldflags", "include_paths"]),
    st.lists(st.text(st.sampled_from("a -\0\ud800"), max_size=2), max_size=2),
)
def test_words_are_accepted_exactly_if_a_command_line_can_hold_them(field, words):
    request = ORDINARY.to_json() | {field: words}
    if {"\0", "\ud800"} & set("".join(words)):
        with pytest.raises(ValueError):
            BuildSpec.from_json(request)
    else:
        assert BuildSpec.from_json(request).to_json() == request


@pytest.mark.parametrize(
    "name", ["/etc/a", "../a", "a/../../b", "", "a\nb", "main.cpp", "main.cpp/a"]
)
def test_a_request_cannot_name_a_file_outside_its_folder_or_twice(name):
    with pytest.raises(ValueError):
        BuildSpec.from_json(ORDINARY.to_json() | {"headers": [{"name": name, "text": ""}]})


LOG = [
    "\nmain.cpp:2:1: error: ",
    "main.cpp:",
    "cuda.cu(",
    "0",
    "2",
    "999",
    ":",
    "): ",
    " error: ",
    "note: ",
    "\n",
    "'_Z9a'",
    "undefined reference to `",
    "f(",
    "'",
]


@given(st.lists(st.sampled_from(LOG), max_size=20).map("".join))
def test_any_log_gives_a_diagnostic_within_the_source(log):
    result = BuildResult(False, False, None, "fast", False, "", 0, log)
    found = diagnostics(result, ORDINARY, "a = '''\nint f();\n'''")
    assert found and all(each.line in (None, 1, 2, 3) for each in found)


@given(st.sampled_from(["k", "ns::k", "other"]), st.text("int<>, "), st.sampled_from(["", "(int)"]))
def test_each_template_instance_gets_an_expression(name, arguments, nested):
    instance, parameters = f"{name}<{arguments}{nested}>", f"(float (*){nested})"
    cast = f"static_cast<void (*){parameters}>({instance})"
    found = registry.instances([f"void {instance}{parameters}", "k(int)"], {"k"})
    assert found == [instance if name == "other" else cast]


@given(
    st.dictionaries(st.integers(6, 63) | st.integers(-2000, -1), st.integers(0, 255), max_size=6)
)
def test_a_damaged_library_is_read_or_a_value_error(damage):
    data = bytearray((machine().torch / "lib/libshm.so").read_bytes())
    whole = Library(bytes(data))
    assert all(map(whole.offers, whole.defined())) and not any(
        map(whole.offers, whole.unresolved())
    )
    for index, value in damage.items():
        data[index] = value
    with suppress(ValueError):
        Library(bytes(data)).unresolved()


REPORT = """ptxas info    : Compiling entry function '{}' for 'sm_90a'
ptxas info    : Function properties for {}
    {} bytes stack frame, {} bytes spill stores, {} bytes spill loads
ptxas info    : Used {} registers, used 1 barriers, 8 bytes cumulative stack size, {} bytes smem
"""


@given(st.lists(st.integers(0, 99999), min_size=5, max_size=5), st.integers(0, 150))
def test_a_report_that_was_cut_short_lends_no_figures_to_another_kernel(figures, cut):
    stack, stores, loads, registers, shared = figures
    log = REPORT.format("a", "a", *[7] * 5)[:cut] + "\n" + REPORT.format("b", "b", *figures)
    expected = resources.KernelResources("b", registers, stack, stores, loads, shared)
    assert resources.kernels_in(log, "9.0") == (expected,)
    assert resources.without_report(REPORT.format("b", "b", *figures) + "error: x") == "error: x"
