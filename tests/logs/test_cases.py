"""Small inputs in the formats of public reports, each of a kind that was once read wrongly."""

import re
import shlex

import pytest
from support import TESTS, rows_in

from meshsweep.importing.logs import read_log

CASES = TESTS / "cases"
EXPECTED = rows_in((CASES / "expected.csv").read_text())


def as_number(text):
    try:
        return pytest.approx(float(text), rel=0.005)
    except ValueError:
        return None


@pytest.mark.parametrize("case", EXPECTED, ids=lambda case: case["file"])
def test_case(case, project):
    """`a=b` is a value of the last row, `a~b` means that it contains b, and numbers may be 0.5% off."""
    checks = [check.partition("~" if "~" in check else "=") for check in case["expected"].split()]
    code = int(next((value for name, _, value in checks if name == "exit"), 0))
    command = [str(CASES / case["file"]) if word == "FILE" else word for word in shlex.split(case["command"])]
    done = project.call(*command, code=code)
    rows = rows_in(done.stdout)
    found = (rows[-1] if rows else {}) | {"rows": len(rows), "exit": code, "stderr": done.stderr}
    for name, relation, value in checks:
        if relation == "~":
            assert value in found[name]
        elif (number := as_number(value)) is not None:
            assert float(found[name]) == number, name
        else:
            assert found[name] == value


@pytest.mark.parametrize(
    ("case", "lines", "expected"),
    [
        ("titan_2025_mesh", "Converted Linear layers to MXFP8Linear", {"fp8": "mxfp8"}),
        ("titan_2025_mesh", "Applied full activation checkpointing to the model", {"recompute": "full"}),
        (
            "titan_2025_mesh",
            "Building device mesh with parallelism: pp=2, dp_replicate=1, dp_shard=4, cp=1, tp=1\n"
            "Using pipeline schedule Interleaved1F1B with 4 microbatches and 8 stages.\n"
            "Trainer is initialized with local batch size 8, global batch size 32, sequence length 4096",
            {"pp_schedule": "interleaved", "virtual_stages": 4, "micro_batch_size": 2},
        ),
        ("megatron_fsdp2", "  num_distributed_optimizer_instances ..... 2", {"zero_group_size": 4}),
        ("megatron_fsdp2", "  fp4 ..... e2m1", {"doubt": "the row cannot describe FP4"}),
    ],
)
def test_a_setting_in_a_log_is_a_column_or_a_doubt(case, lines, expected, tmp_path):
    (tmp_path / "run.log").write_text((CASES / f"import_{case}.log").read_text() + lines + "\n")
    assert expected.items() <= read_log(tmp_path / "run.log").items()


def test_a_folder_s_import_names_every_file_that_it_leaves_out(project):
    (project.folder / "run.log").write_text((CASES / "import_megatron_fsdp2.log").read_text())
    left_out = {"notes.txt": "nothing ran", "empty.out": "", "job.stdout": "text", "runs.csv": "tp\n1\n"}
    for name, text in left_out.items():
        (project.folder / name).write_text(text)
    done = project.meshsweep("import", ".")
    assert len(rows_in(done.stdout)) == 1
    assert sorted(re.findall(r"(\S+) is left out: ", done.stderr)) == sorted(left_out)
