"""Compilers, exported programs and copies of a model keep its solutions."""

import copy
import functools
import gc
import pickle
import weakref

import kbench
import pytest
import torch
from capture.modules import Gated, Net, submitted
from capture.test_apply import PACKED
from capture.test_guards import CHANGES, SOLUTION, Block
from judging import DEVICES
from kbench.errors import UsageError
from kbench.runtime import examples, kernel, operators, swap
from torch import nn


@pytest.fixture(autouse=True)
def nothing_compiled():
    torch.compiler.reset()


def compiled(model, **options):
    return torch.compile(model, fullgraph=True, **{"backend": "aot_eager"} | options)


def judged(factory, model, cls, batches, source=None, backward=False, device="cpu"):
    with kbench.capture(model, factory.mktemp("problems"), classes=cls, quiet=True) as found:
        for x in batches:
            y = model(x)
            if backward:
                y.sum().backward()
    (problem,) = found.problems.values()
    return submitted(problem, source, factory.mktemp("runs"), device)


@pytest.fixture(scope="module", params=DEVICES)
def trained(request, tmp_path_factory):
    batches = [torch.randn(n, 16, device=request.param) for n in (1, 40)]
    net = Net().to(request.param)
    return judged(tmp_path_factory, net, Gated, batches, None, True, request.param), request.param


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    return judged(tmp_path_factory, Net(), Gated, [torch.randn(n, 16) for n in (1, 40)], PACKED)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_one_graph_serves_the_range_with_gradients(trained, backend):
    (run, device), graphs = trained, torch._dynamo.utils.counters["stats"]
    plain = copy.deepcopy(net := Net().to(device))
    counts = kbench.apply(net, run, strict=True).calls["Gated"]
    model, before = compiled(net, backend=backend, dynamic=True), graphs["unique_graphs"]
    for n in (5, 17, 40):
        results = []
        for each, parameters in ((model, net.parameters()), (plain, plain.parameters())):
            x = torch.linspace(-1, 1, n * 16, device=device).view(n, 16).requires_grad_()
            results.append([y := each(x), *torch.autograd.grad(y.square().sum(), [x, *parameters])])
        torch.testing.assert_close(*results, rtol=1e-4, atol=1e-3)
    assert counts.solution == 9 and graphs["unique_graphs"] == before + 1


@pytest.mark.gpu
@torch.no_grad()
def test_cuda_graphs_replay_the_solution_and_follow_packed_weights(tmp_path_factory):
    xs = torch.randn(6, 4, 16, device="cuda")
    for source in (None, PACKED):
        plain = copy.deepcopy(net := Net().cuda())
        run = judged(tmp_path_factory, net, Gated, xs[:1], source, device="cuda")
        counts = kbench.apply(net, run, strict=True).calls["Gated"]
        model = compiled(net, backend="inductor", mode="reduce-overhead")
        for x in xs:
            torch.testing.assert_close(model(x).clone(), plain(x), rtol=1e-3, atol=1e-3)
            for each in (net, plain):
                each.blocks[0].a.weight.mul_(1.1)
        assert counts.solution == 18 if source else 0 < counts.solution < 18


def test_the_operator_passes_opcheck(trained):
    run, device = trained
    kbench.apply(Net().to(device), run)
    _, arguments = examples.example(kernel.LOADED[run.name], 0, [(-1, 1, False)])
    for x in (*arguments[3], *arguments[4]):
        x.requires_grad_()
    assert set(torch.library.opcheck(operators.SOLUTION, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize("strict", [False, True])
@torch.no_grad()
def test_an_exported_program_calls_the_solution_with_its_own_weights(packed, strict):
    net, other = Net(), Net()
    counts = kbench.apply(net, packed).calls["Gated"]
    rows = {0: torch.export.Dim("rows", min=2, max=40)}
    program = torch.export.export(net, (torch.randn(4, 16),), dynamic_shapes=[rows], strict=strict)
    torch.export.save(program, "net.pt2")
    (loaded := torch.export.load("net.pt2").module()).load_state_dict(other.state_dict())
    torch.testing.assert_close(loaded(x := torch.randn(23, 16)), other(x))
    assert (counts.solution, counts.original) == (3, {})


@pytest.mark.parametrize("twin_of", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
@pytest.mark.parametrize("run_as", [lambda x: x, compiled])
@torch.no_grad()
def test_a_copy_keeps_the_solution_and_has_its_own_weights(packed, twin_of, run_as):
    net, other, x = Net(), Net(), torch.randn(7, 16)
    expected = net(x)
    kbench.apply(net, packed, strict=True)
    (twin := twin_of(net)).load_state_dict(other.state_dict())
    torch.testing.assert_close(run_as(twin)(x), other(x))
    assert twin.blocks[0].forward.kernel.counts.solution == 3
    torch.testing.assert_close(net(x), expected)


def test_a_program_that_was_exported_without_gradients_still_gives_them(trained):
    run, device = trained
    plain, x = copy.deepcopy(net := Net().to(device)), torch.randn(4, 16, device=device)
    kbench.apply(net, run, strict=True)
    with torch.no_grad():
        program = torch.export.export(net, (x,)).module()
    x.requires_grad_()
    found = [torch.autograd.grad(each(x).sum(), x) for each in (program, plain)]
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-3)


@torch.no_grad()
def test_a_compiled_call_with_a_tensor_of_another_class_goes_to_the_original(block):
    class Special(torch.Tensor):
        pass

    counts = kbench.apply(net := nn.Sequential(Block()), block).calls["Block"]
    with pytest.warns(UserWarning, match="kbench"):
        compiled(net, backend="eager")(torch.randn(8, 16).as_subclass(Special))
    assert counts.solution == 0


def test_a_compiled_call_that_was_not_judged_is_told(packed):
    plain, x = copy.deepcopy(net := Net()), torch.randn(41, 16)
    with kbench.apply(net, packed) as applied:
        with (
            torch.no_grad(),
            pytest.warns(UserWarning, match=r"another shape.*x=float32\[\?, \?\]"),
        ):
            torch.testing.assert_close(compiled(net)(x), plain(x))
        with pytest.warns(UserWarning, match="no_grad"):
            compiled(net)(x[:4]).sum().backward()
    assert set(applied.calls["Gated"].original) == {swap.OTHER_ARGUMENTS, swap.GRADIENTS}
    torch.compiler.reset()
    kbench.apply(net, packed, strict=True)
    with torch.no_grad(), pytest.raises(Exception, match="missed its solution"):
        compiled(net)(x)


@pytest.fixture(scope="module")
def block(tmp_path_factory):
    return judged(tmp_path_factory, nn.Sequential(Block()), Block, [torch.randn(8, 16)], SOLUTION)


@pytest.mark.filterwarnings("ignore:kbench")
@pytest.mark.parametrize("change", [name for name in CHANGES if "hook" not in name])
@torch.no_grad()
def test_a_change_after_compiling_counts(block, change):
    plain, xs = copy.deepcopy(net := nn.Sequential(Block())), torch.randn(2, 8, 16)
    counts, model = kbench.apply(net, block).calls["Block"], compiled(net)
    torch.testing.assert_close([model(x) for x in xs], [plain(x) for x in xs])
    assert counts.solution == 2
    for each in (net, plain):
        CHANGES[change](each[0])
    torch.testing.assert_close(model(xs[0]), plain(xs[0]))


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(16, 16), nn.LeakyReLU(0.1))

    def forward(self, x):
        return self.layers(x)


@torch.no_grad()
def test_a_layer_that_is_added_or_replaced_after_compiling_counts(tmp_path_factory):
    x = torch.randn(4, 16)
    run = judged(tmp_path_factory, nn.Sequential(Stack()), Stack, [x])
    for change in (
        lambda layers: layers.append(nn.Tanh()),
        lambda layers: layers.__setitem__(1, nn.LeakyReLU(0.5)),
        lambda layers: layers.__setitem__(1, nn.Tanh()),
        lambda layers: layers.__setitem__(0, nn.Linear(16, 16)),
    ):
        torch.compiler.reset()
        counts = kbench.apply(net := nn.Sequential(Stack()), run).calls["Stack"]
        (model := compiled(net))(x)
        assert counts.solution == 1
        change(net[0].layers)
        torch.testing.assert_close(model(x), net[0].layers(x))


@torch.no_grad()
def test_the_operator_keeps_no_weights_alive(packed):
    kbench.apply(net := Net(), packed)
    compiled(net)(torch.randn(4, 16))
    memory = weakref.ref(net.blocks[0].a.weight.untyped_storage())
    del net
    torch.compiler.reset()
    gc.collect()
    assert memory() is None


class Strided(nn.Module):
    """It changes its input, has whole-number weights, and halves a length."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(4, 4, 3, stride=2, padding=1)
        self.register_buffer("codes", torch.randint(9, (40,)))

    def forward(self, x):
        return self.conv(x.relu_()) * self.codes[:4, None]


@torch.no_grad()
def test_changed_inputs_constants_and_sizes_without_a_formula(tmp_path_factory):
    plain = copy.deepcopy(net := nn.Sequential(Strided()))
    run = judged(tmp_path_factory, net, Strided, [torch.randn(2, 4, n) for n in (3, 50)])
    applied, model = kbench.apply(net, run, strict=True), compiled(net, dynamic=True)
    for x in (torch.randn(2, 4, n) for n in (8, 21)):
        torch.testing.assert_close(model(own := x.clone()), plain(x))
        assert torch.equal(own, x)
    assert applied.calls["Strided"].solution == 2
    net[0].codes.data[0] += 1
    for each, words in ((net, "not as it was captured"), (model, "`codes`")):
        with pytest.raises(UsageError, match=words):
            each(x)


@torch.no_grad()
def test_the_eager_and_the_compiled_model_both_notice_one_write(block):
    plain, x = copy.deepcopy(net := nn.Sequential(Block())), torch.randn(8, 16)
    kbench.apply(net, block, strict=True)
    model = compiled(net)
    for order in ((net, model), (model, net), (net, model)):
        torch.testing.assert_close([each(x) for each in order], [plain(x)] * 2)
        for each in (net, plain):
            CHANGES["data in place"](each[0])


def test_it_compiles_in_inference_mode_and_under_autocast(tmp_path_factory):
    net, x = Net(), torch.randn(4, 16)
    with torch.inference_mode(), torch.autocast("cpu"):
        expected, run = net(x), judged(tmp_path_factory, net, Gated, [x])
        counts = kbench.apply(net, run, strict=True).calls["Gated"]
        assert torch.equal(compiled(net)(x), expected) and counts.solution == 3


PACKS_FOR_LARGE_CALLS = """
class ModelNew(Model):
    def forward(self, x):
        if len(x) < 20:
            return super().forward(x)
        if not hasattr(self, "turned"):
            self.turned = self.fc.weight.T.contiguous()
        return (x @ self.turned).relu() * 0.5 + 1
"""


@torch.no_grad()
def test_weights_that_are_packed_only_at_a_later_size_are_watched(tmp_path_factory):
    small, large = torch.randn(2, 16), torch.randn(40, 16)
    run = judged(
        tmp_path_factory, nn.Sequential(Block()), Block, [small, large], PACKS_FOR_LARGE_CALLS
    )
    for run_as in (lambda x: x, functools.partial(compiled, dynamic=True)):
        plain = copy.deepcopy(net := nn.Sequential(Block()))
        kbench.apply(net, run, strict=True)
        model = run_as(net)
        model(small), model(large)
        for each in (net, plain):
            CHANGES["data swapped"](each[0])
        torch.testing.assert_close(model(large), plain(large))
