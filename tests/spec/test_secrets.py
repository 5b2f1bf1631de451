"""No credential is written to a file. The ones here are made up."""

import json
import re

import pytest
import yaml
from support import ROOT, scripted

from meshsweep.errors import InputError
from meshsweep.launch.moved_secrets import _only_lost_secrets
from meshsweep.spec import secrets
from meshsweep.spec.settings.loading import load_config

HF = "hf_" + "aB3" * 11
HEX = "3f" * 20
PLAIN = "correct-horse-7"


@pytest.mark.parametrize(
    "cluster",
    [
        {"env": {"HF": HF}},
        {"env": {"GITHUB_PAT": PLAIN}},
        {"env": {"PGPASSWORD": 12345678}},
        {"env": {"NOTIFY": f"https://hooks.slack.com/services/T0/B0/{PLAIN}"}},
        {"env": {"https_proxy": f"http://me:{PLAIN}@proxy:80"}},
        {"setup": f"module load x\nexport WANDB_API_KEY='{PLAIN}'"},
        {"setup": f"wandb login {HEX}"},
        {"setup": f"export A=${{HF_TOKEN:-{PLAIN}}}"},
        {"prefix": f"apptainer exec --env MY_TOKEN={PLAIN} image.sif"},
        {"launch_options": ["--password", PLAIN]},
        {"submit_options": [f"--export=ALL,HF_TOKEN={PLAIN}"]},
        {"modules": [HF]},
        {"env": {"PGPASSWORD": "$uper5ecret"}},
        {"setup": f"export T=${{T:-{HF}}}"},
        {"setup": f"export WANDB_API_KEY=${{K:-{HEX}}}"},
        {"setup": f"aws configure set aws_secret_access_key {HEX}"},
        {"setup": f"echo 'machine api.wandb.ai login user password {HEX}' >~/.netrc"},
        {"setup": f"""python -c 'os.environ["WANDB_API_KEY"] = "{HEX}"'"""},
        {"setup": f"curl -H 'Authorization: token {HEX}' example.org"},
        {"setup": f"echo {PLAIN} | docker login nvcr.io --password-stdin"},
        {"setup": f"wandb login --host https://example.org {HEX}"},
    ],
    ids=lambda cluster: next(iter(cluster)),
)
def test_a_literal_credential_is_refused_without_being_shown(project, cluster):
    project.configure({"a": scripted()}, cluster=cluster)
    with pytest.raises(InputError, match=rf"cluster\.{next(iter(cluster))}.*credential") as refusal:
        load_config([project.folder / "sweep.yaml"])
    assert HF not in str(refusal.value) and PLAIN not in str(refusal.value)


@pytest.mark.parametrize(
    "text",
    [
        'export HF_TOKEN=$(cat ~/.token) WANDB_API_KEY="$KEY" X=${HF_TOKEN:?missing}',
        "TOKENIZERS_PARALLELISM=false HF_HUB_DISABLE_IMPLICIT_TOKEN=1 HF_TOKEN_PATH=token.txt MAX_TOKEN=4096",
        "GOOGLE_APPLICATION_CREDENTIALS=/etc/me/key.json NCCL_IB_PKEY=2 PASS_THROUGH=all",
        "--eos-token </s> --input-key text --tokenizer-type Llama3 --use-auth-token --hub-token {token}",
        "pip install git+ssh://git@example.org/a.git@" + "3f" * 20,
        "--container-image=docker://ubuntu:24.04@sha256:" + "3f" * 32,
        'export HF_TOKEN="${HF_TOKEN:-}" A=${HF_TOKEN:+--token $HF_TOKEN}; WANDB_API_KEY= python a.py HF_TOKEN=\\$B',
        "bash --login -c 'mkdir -p out' -B /etc/passwd:/etc/passwd:ro -B $HOME/.hf_token:/root/.hf_token:ro",
        'echo "HF_TOKEN: missing" --use_auth_token \\\n # Basic llama3-8b-instruct setup',
        "JSON_KEY=text MODEL_KEY=llama3_8b GOOGLE_APPLICATION_CREDENTIALS=key.json HF_HOME=/a/hf_cacheforexperiments",
        "python hf_checkpointconverter.py /data/task-sk-abcdefghijklmnopqrstuvwxyz; mkdir -p out",
    ],
)
def test_what_only_resembles_one_is_taken(text):
    assert secrets.secret_spans(text) == []


def test_the_examples_hold_none():
    for path in (ROOT / "config").rglob("*.yaml"):
        assert secrets.refuse_secrets(yaml.safe_load(path.read_text())) is None


@pytest.mark.parametrize(
    ("new", "is_same"),
    [
        ("conda activate a", True),
        ("conda activate a\nexport HF_TOKEN=$MINE", True),
        ("conda activate b\nexport HF_TOKEN=$MINE", False),
        ("conda activate a; ulimit -n 9\nexport HF_TOKEN=$MINE", False),
    ],
)
def test_only_the_loss_of_a_credential_keeps_a_run(new, is_same):
    assert _only_lost_secrets({"setup": f"conda activate a\nexport HF_TOKEN={HF}"}, {"setup": new}) == is_same


@pytest.mark.slow
def test_a_job_resolves_a_reference_and_no_file_holds_its_value(project):
    project.env["MINE"] = PLAIN
    experiments = {
        "sees": scripted(f'[ "$LOGIN" = "$MINE" ] && [ ${{#LOGIN}} = {len(PLAIN)} ] || exit 3'),
        "tells": scripted('echo "RuntimeError: $LOGIN is not valid"; exit 1'),
    }
    project.configure(experiments, cluster={"env": {"LOGIN": "${MINE}"}})
    project.run()
    rows = project.by_experiment()
    assert rows["sees"]["status"] == "completed" and "(hidden) is not valid" in rows["tells"]["evidence"]
    holders = [path for path in project.folder.rglob("*") if path.is_file() and PLAIN.encode() in path.read_bytes()]
    assert holders == [project.folders("tells")[0] / "log.out"]

    assert "credential" in project.run("--config", f"cluster={{env: {{HF: {HF}}}}}", code=2).stderr
    assert not any(HF in path.read_text() for path in project.folder.glob(".snakemake/log/*"))


@pytest.mark.slow
def test_taking_a_credential_out_of_a_finished_sweep_repeats_no_run(project):
    def configure(login, sizes):
        cluster = {"env": {"HF": login, "A": "1"}, "setup": f"export GITHUB_PAT={login}"}
        project.configure({"a": scripted(f"true --hub-token {login}", micro_batch_size=sizes)}, cluster=cluster)

    # As in a release that took them.
    (project.folder / "sitecustomize.py").write_text(
        "import meshsweep.spec.secrets\nmeshsweep.spec.secrets.refuse_secrets = lambda given: None\n"
    )
    project.env |= {"PYTHONPATH": str(project.folder), "HF_TOKEN": HF}
    configure(HF, 1)
    project.measure()
    del project.env["PYTHONPATH"]
    (first,) = project.folders()
    token = json.loads((first / "attempt.json").read_text())["token"]
    for sizes in ([1, 2], [1, 2, 4]):
        configure("${HF_TOKEN}", sizes)
        project.measure()
        assert [row["attempts"] for row in project.summary()] == [1] * len(sizes)
    assert token in (first / "attempt.json").read_text()
    assert not re.search(HF, (project.results / "sweep.yaml").read_text())
