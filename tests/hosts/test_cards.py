"""Cards that are set up otherwise, or are slower, with stand-ins for the driver."""

import contextlib
import socket
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from kbench.devices import cards
from kbench.devices.cuda import clock, driver, lead, memory, runner
from kbench.devices.cuda.device import Cuda
from kbench.devices.cuda.driver import api
from kbench.errors import MachineError
from kbench.judge.sharing.card import SharedCard
from kbench.protocol.channel import Channel
from kbench.protocol.messages import Arguments, Arm, Go
from kbench.sandbox.policy import Policy

OK, INVALID = api.CUresult.CUDA_SUCCESS, api.CUresult.CUDA_ERROR_INVALID_VALUE
MIB = 1 << 20
ON_AN_H100 = (256 * MIB, 1_600_000)


@pytest.fixture
def attributes(monkeypatch):
    """What the driver says of the card. It refuses any other question."""

    def cuDeviceGetAttribute(attribute, device):
        name = attribute.name.removeprefix("CU_DEVICE_ATTRIBUTE_")
        return (OK, known[name]) if name in known else (INVALID, None)

    known = {}
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(api, "cuInit", lambda flags: (OK,))
    monkeypatch.setattr(api, "cuDeviceGetAttribute", cuDeviceGetAttribute)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (1, 2))
    return known


@pytest.mark.parametrize(
    ("mode", "mps", "remedy"),
    [
        (3, 0, "nvidia-smi -c DEFAULT"),
        (2, 0, "nvidia-smi -c DEFAULT"),
        (0, 1, "End MPS"),
        (3, 1, "End MPS"),
    ],
)
def test_a_card_whose_contexts_do_not_take_turns_is_refused(
    monkeypatch, attributes, mode, mps, remedy
):
    attributes.update(COMPUTE_MODE=mode, MPS_ENABLED=mps)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    card = SharedCard(cards.Card("cuda", "GPU-0", "H100"))
    monkeypatch.setattr(card, "_opening", SimpleNamespace(hold=contextlib.nullcontext))
    with pytest.raises(MachineError, match=remedy), card.admit(alone=False, workers=lambda: 2):
        pass


@pytest.mark.parametrize("said", [{"COMPUTE_MODE": 0, "MPS_ENABLED": 0}, {}])
def test_a_usual_card_opens_even_if_its_driver_does_not_answer(attributes, said):
    attributes.update(said)
    assert Cuda("GPU-0").memory() == (1, 2)


def test_a_worker_gets_no_imex_channel(monkeypatch, tmp_path):
    nodes = [tmp_path / name for name in ("nvidia0", "nvidia-caps", "nvidia-caps-imex-channels")]
    for node in nodes:
        node.touch()
    monkeypatch.setattr(Path, "glob", lambda *_: nodes)
    assert [p for p in Policy(frozenset(), gpu=True).devices() if p in nodes] == nodes[:2]


@pytest.mark.parametrize("kind", ["FABRIC", "NONE"])
def test_fabric_memory_is_named_when_it_cannot_be_shared(monkeypatch, kind):
    properties = api.CUmemAllocationProp()
    properties.requestedHandleTypes = getattr(
        api.CUmemAllocationHandleType, f"CU_MEM_HANDLE_TYPE_{kind}"
    )
    monkeypatch.setattr(api, "cuMemRetainAllocationHandle", lambda address: (OK, 1))
    monkeypatch.setattr(api, "cuMemExportToShareableHandle", lambda *_: (INVALID, None))
    monkeypatch.setattr(api, "cuMemGetAllocationPropertiesFromHandle", lambda _: (OK, properties))
    monkeypatch.setattr(api, "cuMemRelease", lambda handle: (OK,))
    with pytest.raises(driver.DriverError) as raised:
        driver.export_mapped(0)
    assert ("IMEX channel" in str(raised.value)) == (kind == "FABRIC")


@pytest.mark.parametrize("mhz", [1755, 1785, 1980])
@pytest.mark.parametrize("flush_us", [55, 100, 400])  # Up to a fourfold disturbance.
def test_hopper_keeps_the_longest_pause_and_flush(mhz, flush_us):
    assert lead.fitted(60 * MIB, 256 * MIB / flush_us, mhz) == ON_AN_H100


@pytest.mark.parametrize(
    ("cache_mib", "gb_per_s", "mhz"),
    [(4, 240, 1590), (48, 230, 2040), (6, 480, 1695), (40, 1400, 1410), (24, 180, 2400)],
    ids=["T4", "L4", "A10", "A100", "GB10"],
)
def test_a_slower_card_ends_both_within_a_time_slice(cache_mib, gb_per_s, mhz):
    flush, _ = found = lead.fitted(cache_mib * MIB, gb_per_s * 1e3, mhz)
    assert flush >= 2 * cache_mib * MIB and found.launch_cycles / mhz > 600
    assert flush / (gb_per_s * 1e3) + found.pause_cycles / mhz < 1601


@pytest.mark.parametrize(
    ("flush_us", "said", "shortened"),
    [
        (100, {"CLOCK_RATE": 1_980_000}, False),
        (1100, {}, False),
        (1100, {"CLOCK_RATE": 585_000}, True),
    ],
    ids=["H100", "mute", "slow"],
)
def test_both_clocks_flush_and_pause_alike(monkeypatch, attributes, flush_us, said, shortened):
    class Buffer(torch.Tensor):
        def zero_(self):
            queued.append(self.nbytes)
            return self

    def event():
        nothing = dict.fromkeys(("record", "synchronize", "query"), list)
        return SimpleNamespace(**nothing, elapsed_time=lambda other: flush_us / 1e3)

    queued, empty = [], torch.empty
    attributes.update(said)
    monkeypatch.setattr(api, "cuStreamCreate", lambda flags: (OK, 1))
    monkeypatch.setattr(api, "cuStreamWaitValue32", lambda *_: (OK,))
    monkeypatch.setattr(
        torch, "empty", lambda n, dtype, device: empty(n, dtype=dtype).as_subclass(Buffer)
    )
    monkeypatch.setattr(torch._C, "_accelerator_setAllocatorSettings", str)
    monkeypatch.setattr(torch.cuda, "synchronize", list)
    monkeypatch.setattr(torch.cuda, "_sleep", queued.append)
    monkeypatch.setattr(memory, "cache_bytes", lambda: 4 * MIB)
    monkeypatch.setattr(memory, "event", event)
    arena = memory.CardRegion.__new__(memory.CardRegion)
    arena.done_flag = 0
    judge, worker = clock.CardClock(), runner.CardRunner(None)
    judge.release(arena, 1, 1)
    pause, flush, _ = queued[-3:]
    sender, receiver = map(Channel, socket.socketpair())
    sender.post(Arm(arguments=Arguments(template="", tensors=[]), timed=True, lead=judge.lead))
    worker.arm(arena, receiver.expect(Arm))
    worker.run(list, Go())
    assert queued[-2:] == [flush, pause - lead.GO_CYCLES]
    assert (tuple(queued[-2:]) != ON_AN_H100) == shortened
