"""What meshsweep does around any adapter: its doubts, its trials and the doctor's check."""

import pytest
from support import ROOT, scripted

# It logs as Megatron-LM does. Its last stage is the slower one, and holds too much with a micro-batch of 4.
PLUGIN = """
from meshsweep.spec.job import Program
from meshsweep.spec.settings.validation import Section
from meshsweep.trainers.base import Needs, Trainer

class Options(Section):
    hidden: int = 64
    offloads: bool = False

class Mimic(Trainer):
    options = Options
    logged_columns = ("hidden_size", "num_experts", "tp", "grad_dtype")
    has_trials = True

    def doubts(self, training):
        return ["it offloads"] * Options(**training.options or {}).offloads

    def needs(self, experiment):
        return Needs(check="import json; print('version', json.loads('9'), 'is not supported')")

    def program(self, training, placement, step_ms=100):
        text = f"  hidden_size ...... {Options(**training.options or {}).hidden}\\n"
        text += "  tensor_model_parallel_size ...... 1\\n"
        for step in (1, 2, 3, 4):
            text += f" iteration {step}/ 4 | elapsed time per iteration (ms): {step_ms} |\\n"
        return Program('cat "$MESHSWEEP_RUN_DIR/said"', "node", "iteration", {"said": text})

    def trial_program(self, training, placement, rank):
        if rank and training.run.layout.micro_batch_size == 4:
            return Program("echo 'torch.OutOfMemoryError: CUDA out of memory.'; exit 1", "rank", "iteration")
        return self.program(training, placement, 50 + rank)
"""
pytestmark = pytest.mark.slow


@pytest.fixture
def project(project):
    (about := project.folder / "mimic-1.dist-info").mkdir()
    (about / "METADATA").write_text("Metadata-Version: 2.1\nName: mimic\nVersion: 1\n")
    (about / "entry_points.txt").write_text("[meshsweep.trainers]\nmimic = mimic:Mimic\n")
    (project.folder / "mimic.py").write_text(PLUGIN)
    project.env["PYTHONPATH"] = f"{project.folder}:{ROOT / 'src'}"
    return project


def mimic(options=None, **settings):
    return scripted(**{"trainer": "mimic", "trainer_options": options or {}, "tp": 1, "pp": 1} | settings)


def test_doubts_and_trials(project):
    experiments = {"offloading": mimic({"offloads": True}), "wider": mimic({"hidden": 128})}
    project.configure(experiments | {"tried": mimic(gpus=4, pp=2, micro_batch_size=4, dry_run="device")})
    project.run()
    rows = project.by_experiment()
    assert (rows["offloading"]["doubt"], rows["wider"]["doubt"]) == ("it offloads", "its log has hidden_size 128")
    fallback, too_large = sorted((row for row in project.summary() if row["gpus"] == 4), key=lambda row: row["status"])
    assert (too_large["status"], too_large["dry_run_fits"]) == ("skipped", False)
    assert (fallback["step_time_s"], fallback["dry_run_compute_s"], fallback.get("doubt")) == (0.1, 0.052, None)


def test_the_doctor_makes_the_adapter_s_check_and_a_trial_needs_its_trainer_s_help(project):
    project.configure({"a": mimic()})
    problems = [
        row for row in project.table("doctor", "--configfile", "sweep.yaml", code=1) if row["result"] == "problem"
    ]
    assert [row["found"] for row in problems] == ["version 9 is not supported"]
    project.configure({"a": scripted(dry_run="device")})
    assert "command cannot run one rank" in project.meshsweep("plan", "--configfile", "sweep.yaml", code=2).stderr
