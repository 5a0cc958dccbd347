"""Device selection, on simulated GPUs."""

import pytest
import torch

from core.devices import choose_device
from core.files import InputError

ARCHITECTURES = ["sm_75", "sm_80", "sm_90a"]


@pytest.fixture
def simulate_gpus(monkeypatch):
    """Return a function that simulates one GPU for each compute capability, and a torch built for `architectures`."""

    def simulate(*capabilities, architectures=ARCHITECTURES):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(capabilities))
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(capabilities))
        monkeypatch.setattr(torch.cuda, "get_device_capability", capabilities.__getitem__)
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: architectures)
        monkeypatch.setattr(torch.cuda, "set_device", lambda index: None)

    return simulate


def test_the_selected_gpu_is_checked(simulate_gpus, capsys):
    simulate_gpus((6, 1), (8, 6), (12, 0))
    assert choose_device("cuda:1") == torch.device("cuda:1")
    with pytest.raises(InputError, match=r"GPU 0 \(compute capability 6.1\) is too old"):
        choose_device("cuda")
    with pytest.raises(InputError, match=r"GPU 2 \(compute capability 12.0\) is too new"):
        choose_device("cuda:2")
    assert choose_device("auto") == torch.device("cpu")
    assert "Using the CPU: GPU 0" in capsys.readouterr().out


@pytest.mark.parametrize("architectures", [["sm_90", "compute_90"], ["gfx942"]], ids=["PTX", "ROCm"])
def test_new_gpu_is_accepted_if_the_build_can_run_on_it(simulate_gpus, architectures):
    simulate_gpus((12, 0), architectures=architectures)
    assert choose_device("auto") == torch.device("cuda:0")


def test_each_rank_needs_a_gpu(simulate_gpus, monkeypatch):
    simulate_gpus((8, 0), (8, 0))
    for name, value in {"TORCHELASTIC_RUN_ID": "a", "LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "2"}.items():
        monkeypatch.setenv(name, value)
    assert choose_device("auto") == torch.device("cuda:1")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "3")
    with pytest.raises(InputError, match="started 3 ranks .* --nproc-per-node 2"):
        choose_device("auto")


@pytest.mark.parametrize(("name", "cause"), [("mps", "not supported"), ("cuda", "not on this machine")])
def test_unavailable_device_lists_the_choices(simulate_gpus, name, cause):
    simulate_gpus()
    with pytest.raises(InputError, match=f"--device {name}: {cause}; choose from auto, cpu$"):
        choose_device(name)
