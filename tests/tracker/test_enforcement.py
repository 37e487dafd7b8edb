from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rayfleet.planning.placement.sizing import with_margin
from rayfleet.specs.action import ActionSpec
from rayfleet.specs.settings import FleetSettings
from rayfleet_actors.agent.tracker import Reading, Verdict, Watch, installed_torch, judge
from rayfleet_actors.agent.tracker.caps import cap_environment
from rayfleet_actors.protocol.messages import AttemptKey, Launch

A = AttemptKey("a", 1)
SLICE = {"uuid": "GPU-0", "index": 0, "memory_mib": 4096}
TORCH = "PYTORCH_CUDA_ALLOC_CONF"


def verdict_after(uses, *, card="GPU-0", whole_cards=False, **settings):
    """One use every five seconds."""
    verdict, watch = Verdict(), Watch(A, [SLICE], whole_cards=whole_cards)
    for step, used in enumerate(uses):
        readings = {A: Reading({}, {}, {} if used is None else {card: used})}
        verdict = judge(verdict, [watch], readings, FleetSettings.parse(settings), now=5 * step)
    return verdict


def test_an_action_over_its_slice_for_the_whole_grace_is_stopped_with_both_amounts():
    assert "asked for 4GiB of GPU memory but used 12GiB on card 0" in verdict_after([12288] * 3).stop[A]


@pytest.mark.parametrize(
    "uses", [[4096] * 9, [9000, 9000], [9000, 9000, 4000, 9000, 9000], [9000, None, 9000], [None] * 9]
)
def test_a_full_slice_a_short_spike_and_an_unknown_use_are_left_alone(uses):
    assert not verdict_after(uses).stop


def test_the_policy_can_be_to_warn_or_to_do_nothing():
    warned = verdict_after([4097] * 3, overrun="warn")

    assert (warned.stop, list(warned.warn)) == ({}, [A])
    assert verdict_after([4097] * 3, overrun="off") == Verdict()


def test_a_whole_card_cannot_be_overrun_but_someone_elses_card_can():
    assert not verdict_after([9000] * 3, whole_cards=True).stop
    assert not verdict_after([6] * 3, card="GPU-1").stop
    assert "no memory on card GPU-1" in verdict_after([9000] * 3, card="GPU-1", whole_cards=True).stop[A]


@pytest.fixture
def caps(track):
    def of(env=None, torch=None, sizes=(4608,), fleet=None, **changes):
        tracker = track(2, local=True, simulated=True, fleet=fleet or {})
        cards = tracker.sample().node.cards
        slices = [{"uuid": cards[n].uuid, "index": n, "memory_mib": mib} for n, mib in enumerate(sizes)]
        return tracker.caps(replace(Launch(A, ActionSpec(), slices, 1), **changes), env or {}, torch)

    return of


def test_each_framework_is_capped_with_room_left_for_cudas_context(caps):
    assert caps(torch="2.10.0+cu128") == {
        TORCH: "per_process_memory_fraction:0.2500",
        "XLA_CLIENT_MEM_FRACTION": "0.2500",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        "TF_FORCE_GPU_ALLOW_GROWTH": "true",
        "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT": "0=4608MB",
    }


@pytest.mark.parametrize(
    ("mib", "card", "allowed"), [(4096, 24_000, 3584), (4096, 80_000, 3072), (1024, 80_000, 512)]
)
def test_a_large_card_needs_more_room_for_the_context_but_never_over_half_of_the_slice(mib, card, allowed):
    fraction = float(cap_environment([(mib, card)], {}, None)["XLA_CLIENT_MEM_FRACTION"])

    assert allowed - card / 10_000 < fraction * card <= allowed


@given(tensors=st.integers(1, 13_000), card=st.sampled_from([(15_000, 100), (32_000, 300), (143_000, 500)]))
def test_a_size_learned_from_a_peak_has_a_cap_that_admits_the_same_run(tensors, card):
    total, leanest_context = card
    learned = with_margin(tensors + leanest_context)

    assert float(cap_environment([(learned, total)], {}, None)["XLA_CLIENT_MEM_FRACTION"]) * total >= tensors


def test_slices_of_unequal_size_keep_all_that_they_were_given(caps):
    capped = caps(sizes=(8704, 1024))

    assert capped["XLA_CLIENT_MEM_FRACTION"] == "0.5000"
    assert capped["CUDA_MPS_PINNED_DEVICE_MEM_LIMIT"] == "0=8704MB,1=1024MB"


@pytest.mark.parametrize("version", [None, "2.9.1", "1.13.1", "2.10.0a0+b558c98", "nightly"])
def test_a_pytorch_that_might_refuse_the_option_is_not_given_it(caps, version):
    assert TORCH not in caps(torch=version)


@pytest.mark.parametrize("variable", [TORCH, "PYTORCH_ALLOC_CONF"])
def test_the_users_allocator_options_are_kept(caps, variable):
    capped = caps({variable: "expandable_segments:True"}, "3.0.0")

    assert capped[TORCH] == "expandable_segments:True,per_process_memory_fraction:0.2500"
    assert TORCH not in caps({variable: "per_process_memory_fraction:0.1"}, "3.0.0")


def test_jax_is_never_given_both_of_its_variables(caps):
    assert "XLA_CLIENT_MEM_FRACTION" not in caps({"XLA_PYTHON_CLIENT_MEM_FRACTION": ".1"})


def test_nothing_is_capped_on_whole_cards_without_a_card_or_when_the_policy_is_off(caps):
    assert caps(whole_cards=True) == caps(sizes=()) == caps(fleet={"overrun": "off"}) == {}


@pytest.mark.parametrize(
    ("command", "version"),
    [
        (["python", "train.py"], "2.10.0+cu128"),
        ("python train.py --epochs 3", "2.10.0+cu128"),
        (["venv/bin/python", "train.py"], "2.10.0+cu128"),
        ("python prepare.py && /other/bin/python train.py", None),
        (["conda", "run", "python"], None),
        (["python3.9"], None),
        ("python 'unclosed", None),
    ],
)
def test_pytorchs_version_is_known_only_for_a_command_that_plainly_runs_it(tmp_path, command, version):
    (tmp_path / "venv/lib/python3.11/site-packages/torch-2.10.0+cu128.dist-info").mkdir(parents=True)
    (tmp_path / "venv/bin").mkdir()
    (tmp_path / "venv/pyvenv.cfg").touch()
    for program in ("python", "conda"):
        (tmp_path / "venv/bin" / program).touch(0o755)

    assert installed_torch(command, {"PATH": str(tmp_path / "venv/bin")}, tmp_path) == version
