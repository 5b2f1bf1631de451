"""The system presets, and how their networks are modelled."""

import csv
import tarfile

import numpy as np
import pytest
from support import TESTS

from meshsweep.predict.calibration import as_yaml
from meshsweep.predict.machine import Machine
from meshsweep.predict.network import group
from meshsweep.predict.prediction import predict
from meshsweep.spec.job import is_gpu_model
from meshsweep.spec.models.families import PRESETS as MODELS
from meshsweep.spec.run import Run
from meshsweep.spec.settings.system import PRESETS, load_system
from meshsweep.table.run_table import completed, read_run_table

DEVICE_NAMES = {
    "a100-40gb": "NVIDIA A100-SXM4-40GB",
    "h100-sxm": "NVIDIA H100 80GB HBM3",
    "h200": "NVIDIA H200",
    "gh200": "NVIDIA GH200 120GB",
    "b200": "NVIDIA B200",
    "gb200": "NVIDIA GB200",
    "b300": "NVIDIA B300 SXM6 AC",
    "gb300": "NVIDIA GB300",
    "mi300x": "AMD Instinct MI300X",
    "mi355x": "AMD Instinct MI355X",
    "mi325x": "AMD Instinct MI325X",
    "mi250x": "AMD Instinct MI250X",
    "h100-pcie": "NVIDIA H100 PCIe",
    "h20": "NVIDIA H20",
    "l40s": "NVIDIA L40S",
    "rtx-4090": "NVIDIA GeForce RTX 4090",
    "rtx-5090": "NVIDIA GeForce RTX 5090",
    "rtx-a6000": "NVIDIA RTX A6000",
    "rtx-pro-6000": "NVIDIA RTX PRO 6000 Blackwell Workstation Edition",
}


def seconds_per_byte(system, size, near):
    machine = Machine.of(load_system(system), "bf16")
    return group(machine, np.array(float(size)), np.array(float(near))).seconds_per_byte


def step_time_s(system, **layout):
    run = Run.from_row(vars(MODELS["llama-8B"]) | {"seq_len": 4096, "zero_stage": 3} | layout)
    return predict([run], load_system(system), {}).step_time_s[0]


@pytest.mark.parametrize("name", sorted(path.stem for path in PRESETS.glob("*.yaml") if path.stem != "local"))
def test_fp8_is_twice_as_fast_as_bf16_where_the_gpu_has_it(name):
    peaks = load_system(name).peak_tflops
    # The L40S's datasheet has 362.05 and 733.
    doubled = pytest.approx(2 * peaks["bf16"], rel=0.02 if name == "l40s" else 1e-3)
    assert peaks.get("fp8") == (None if name.startswith(("a100", "mi250", "rtx-a")) else doubled)


@pytest.mark.parametrize("name", DEVICE_NAMES)
def test_a_preset_matches_only_its_own_device(name):
    model = load_system(name).gpu_model
    assert [preset for preset, device in DEVICE_NAMES.items() if is_gpu_model(model, device)] == [name]


def test_every_published_run_has_a_system_and_stays_below_its_peak(data):
    folder, mfus = data / "published", {}
    for path in sorted(folder.glob("*.csv")):
        if "system" not in next(csv.reader(path.read_text().splitlines())):
            continue
        rows = read_run_table(path).checked().rows
        systems = {
            name: load_system(f"{name}.yaml" if (folder / f"{name}.yaml").exists() else name, folder)
            for name in {row["system"] for row in rows}
        }
        for index, row in enumerate(rows):
            if row.get("step_time_s") or row.get("tok/s/gpu"):
                mfus[path.name, index] = completed(row, systems[row["system"]]).get("mfu", np.nan)
    assert mfus
    assert {place: mfu for place, mfu in mfus.items() if not 0 < mfu <= 100} == {}


@pytest.mark.parametrize(
    ("name", "size", "share"),
    [
        ("mi300x", 2, 1 / 7),
        ("mi355x", 4, 3 / 7),
        ("mi300x", 8, 1),
        ("gh200", 2, 1 / 3),
        ("gh200", 4, 1),
        ("b300", 2, 1),
    ],
)
def test_a_group_in_a_mesh_has_only_the_links_between_its_members(name, size, share):
    switched = seconds_per_byte({"base": name, "fast_topology": "switch"}, size, size)
    assert switched / seconds_per_byte(name, size, size) == pytest.approx(share)


@pytest.mark.parametrize(
    ("keys", "near"), [({"slow_link_gbs": 400}, 1), ({"gpus_per_node": 1}, 1), ({"device": "cpu"}, 2)]
)
def test_a_mesh_does_not_slow_ranks_that_do_not_use_it(keys, near):
    mesh = {"base": "gh200", **keys}
    assert seconds_per_byte(mesh, 2, near) == seconds_per_byte(mesh | {"fast_topology": "switch"}, 2, near)


def test_more_than_two_gpus_share_their_pcie():
    switched = {"base": "l40s", "fast_topology": "switch"}
    assert seconds_per_byte("l40s", 2, 2) == seconds_per_byte(switched, 2, 2)
    assert seconds_per_byte("l40s", 8, 8) > 1.5 * seconds_per_byte(switched, 8, 8)


def test_a_stored_system_keeps_its_topology(tmp_path):
    with tarfile.open(TESTS / "released" / "0.1.0" / "project.tar.xz") as archive:
        (tmp_path / "old.yaml").write_bytes(archive.extractfile("results/fitted_system.yaml").read())
    (tmp_path / "new.yaml").write_text(as_yaml(load_system("mi300x")))
    assert [load_system(name, tmp_path).fast_topology for name in ("old.yaml", "new.yaml")] == ["switch", "mesh"]


@pytest.mark.parametrize(
    ("dp", "tp", "pp", "fits"),
    [(72, 1, 1, True), (9, 8, 1, True), (3, 8, 2, True), (73, 1, 1, False), (16, 8, 1, False), (8, 8, 2, False)],
)
def test_only_a_job_larger_than_a_rack_uses_the_slow_network(dp, tp, pp, fits):
    usual_s, throttled_s = (
        step_time_s({"base": "gb200", "slow_link_gbs": gbs}, dp=dp, tp=tp, pp=pp) for gbs in (50, 0.5)
    )
    assert usual_s == throttled_s if fits else 0 < usual_s < throttled_s
