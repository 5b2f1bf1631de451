"""What a colleague sees who gets the page or its address: on a screen, on a phone and in print."""

import re
import shlex

import pytest
from support import ROOT
from test_report import column, llama, report_of, terms, tiles

from meshsweep import api
from meshsweep.spec.tables.csv_files import write_run_table

pytestmark = pytest.mark.usefixtures("no_figures")
RUNS = [
    llama(tp, rate=1000.0 * tp + gpus, gpus=gpus, model=model)
    for model in ("own-8B", "own-80B")
    for gpus in (8, 16)
    for tp in (2, 4)
]


def view_of(page):
    choices = [page.input_value(f"#{name}") for name in ("model", "gpus", "filter")]
    opened = page.inner_text("#run .winner") if page.is_visible("#run") else None
    return *choices, tiles(page), column(page, "run_name"), opened


@pytest.mark.slow
def test_the_address_carries_the_view_and_back_undoes_each_step(project, visit):
    page = visit(report_of(project, RUNS))
    views = [view_of(page)]
    for step in (
        lambda: page.select_option("#model", "own-80B"),
        lambda: page.select_option("#gpus", "16"),
        lambda: page.click("#all-runs th >> text=tp"),
        lambda: page.click("#all-runs th >> text=tp"),
        lambda: page.type("#filter", "tp=4"),
        lambda: page.click("#all-runs tbody tr:visible"),
    ):
        step()
        views.append(view_of(page))
    assert views[-1][:3] == ("own-80B", "16", "tp=4") and views[-1][-1].startswith("dp 4, tp 4")
    page.reload()
    page.wait_for_selector("body.ready")
    assert view_of(page) == views.pop()
    while views:
        page.go_back()
        assert view_of(page) == views.pop()
    page.select_option("#model", "own-80B")
    page.click("nav >> text=All runs")
    assert page.url.endswith("#model=own-80B")


def test_the_filter_understands_ordinary_terms_and_names_the_others(project, visit):
    rows = [*RUNS, llama(8, model="other"), llama(1, model="other", status="oom")]
    page = visit(report_of(project, rows, system="h100-sxm"))
    expected = {"mfu>=20": 4, "mfu > 20%": 4, "tp!=2": 6, "tp=4, mfu>20": 4, "tp=2,gpus=8": 2, "model=8B": 4}
    expected |= {"tp=2,8": 5, "tok/s/gpu>4,010 and gpus == 16 own": 2, "cp=1 zero=1": 10, "model=other mfu>1": 1}
    for text, count in expected.items():
        page.fill("#filter", text)
        assert (len(column(page, "model")), page.is_visible("#not-understood")) == (count, False), text
    for text, words in {"colour=red": "colour is no column", "tp>": "lacks a value", "tp>many": "no number"}.items():
        page.fill("#filter", text)
        assert words in page.inner_text("#not-understood") and len(column(page, "model")) == 10


@pytest.mark.slow
def test_failures_follow_the_choice_and_open_with_what_happened(project, visit):
    rows = [llama(1, status="oom", model="a", run_name=str(index)) for index in range(201)]
    rows += [llama(8, status="oom", model="b"), llama(8, rate=9.0, model="b", micro_batch_size=2)]
    page = visit(report_of(project, rows, system="h100-sxm"), "#model=b")
    assert page.locator("#failures tbody tr").count() == 1
    page.click(".map button")
    assert page.locator("#run tbody tr").count() == 2
    page.click("#run tbody tr >> text=out of memory")
    assert page.inner_text("#run .outcome").startswith("It ran out of memory. The prediction below was wrong")
    assert "meshsweep export" not in page.inner_text("#run")


@pytest.mark.parametrize("rival", [llama(8), llama(2, pp=4), llama(2, zero_stage=0, recompute="full")])
def test_the_terms_of_a_reason_add_up_and_are_rows_of_its_table(project, visit, rival):
    page = visit(report_of(project, [llama(2), rival], system="h100-sxm"))
    whole, listed = re.search(r"by ([\d.,]+) ms a step: (.*?)\. ", page.inner_text(".why")).groups()
    parts = {
        name: float(ms.replace(",", "")) * (1 if way == "less" else -1)
        for ms, way, name in re.findall(r"([\d.,]+) ms (less|more) on ([^,]+)", listed)
    }
    assert sum(parts.values()) == pytest.approx(float(whole.replace(",", "")))
    ours, theirs = terms(page)[0], terms(page, side=1)[0]
    for name in parts.keys() - {"all else"}:
        assert parts[name] == pytest.approx(1000 * (theirs[name] - ours[name]), abs=11)


@pytest.mark.parametrize(
    "layout",
    [
        {"pp": 1},
        {"pp": 4},
        {"pp": 4, "pp_schedule": "gpipe", "recompute": "full"},
        {"pp": 4, "pp_schedule": "interleaved", "virtual_stages": 2},
        {"pp": 4, "pp_schedule": "zero_bubble", "virtual_stages": 2, "trainer": "native"},
    ],
)
def test_the_simulated_timeline_agrees_with_the_closed_form(project, visit, layout):
    profile = {"forward_ms": 700.0, "backward_ms": 1400.0}
    page = visit(report_of(project, [llama(4, rate=6000.0, **layout | profile)], system="h100-sxm"))
    time, memory = terms(page)
    words = page.inner_text("#decision .step")
    assert float(re.search(r"simulated step takes ([\d.]+)", words)[1]) == pytest.approx(
        time["predicted step"], rel=0.04
    )
    peaks = [float(text.split()[0]) for text in page.locator("#decision .peak").all_inner_texts()]
    assert (len(peaks), max(peaks)) == (layout["pp"], memory["predicted tensors"])
    assert "forward 0.70, backward 1.40" in words


@pytest.mark.slow
def test_systems_stand_side_by_side_with_days_and_cost_on_a_phone_and_in_print(project, visit):
    systems = [{"base": name, "gpu_hour_price": 2} for name in ("a100-80gb", "h100-sxm")]
    keys = {"seq_len": 2048, "global_batch_size": 64, "train_tokens": "1T", "axes": {"pp": 1, "cp": 1}}
    table = api.best("llama-8B", gpus=[8, 16], system=systems, n=1, **keys)
    page = visit(api.report(table, project.folder / "page.html"))
    assert "on 1T tokens" in page.inner_text(".tiles")
    faster = page.locator("#systems tbody tr").first.inner_text().split("\t")
    rates = table[table.gpus == 8]["predicted_tok/s/gpu"].tolist()
    assert (faster[0], faster[4]) == ("h100-sxm predicted", f"{rates[1] / rates[0]:.2f}")
    assert page.locator("#sizes svg").count() == 2 and page.locator("#sizes circle").count() == 8
    page.set_viewport_size({"width": 390, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    for heading in ("Tokens/s", "Days"):
        box = page.locator(".answer th", has_text=heading).bounding_box()
        assert box["x"] + box["width"] <= 390


@pytest.mark.slow
def test_print_shows_every_row_and_column(project, visit):
    rows = [llama(2, rate=9.0, model=f"model-{index}") for index in range(60)]
    page = visit(report_of(project, rows, system="h100-sxm", train_tokens="1T"))
    page.emulate_media(media="print")
    page.set_viewport_size({"width": 980, "height": 700})
    is_cut = "box => box.scrollHeight > box.clientHeight || box.scrollWidth > box.clientWidth"
    assert not any(box.evaluate(is_cut) for box in page.locator(".scroll").all())
    assert page.pdf().startswith(b"%PDF")


@pytest.mark.slow
def test_an_export_command_runs_from_the_folder_of_the_page(project, visit, tmp_path):
    write_run_table(project.folder / "runs.csv", [llama(2, rate=9.0, source=str(tmp_path / "old" / "a.log"))])
    page_path = api.report(project.folder / "runs.csv", tmp_path / "a/b/c/d/e/f/g/page.html", system="h100-sxm")
    page = visit(page_path, "#run=1")
    assert str(tmp_path) not in page.inner_text("#run")
    project.call(*shlex.split(page.inner_text("#run pre")), cwd=page_path.parent)
    assert (page_path.parent / "job" / "megatron.sh").exists()


@pytest.mark.slow
def test_figures_follow_the_chosen_model(project, visit, monkeypatch):
    monkeypatch.undo()
    page = visit(report_of(project, RUNS))
    assert set(page.locator("figure:visible").evaluate_all("all => all.map(each => each.dataset.model)")) == {None}
    page.select_option("#model", "own-8B")
    assert set(page.locator("figure:visible").evaluate_all("all => all.map(each => each.dataset.model)")) == {"own-8B"}


@pytest.mark.slow
def test_the_page_of_an_advice(project, visit):
    job = project.folder / "<b>job.sh"
    job.write_text((ROOT / "tests/jobs/examples/megatron.sh").read_text())
    own, first = project.table("advise", job, "--system", "h100-sxm", "-n", 1, "--report", "advice.html")
    page = visit(project.folder / "advice.html")
    assert page.inner_text(".eyebrow").startswith("<b>job on 32 x h100-sxm")
    assert "--tensor-model-parallel-size" in page.inner_text(".gains") and page.locator(".timeline").count() == 2
    for side, row in enumerate((own, first)):
        assert terms(page, "#comparison", side)[0]["predicted step"] == pytest.approx(
            float(row["predicted_step_time_s"]), abs=0.06
        )
