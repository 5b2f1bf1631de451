"""The pages, in a real browser."""

import shlex

import pytest
from support import ROOT

from meshsweep import api
from meshsweep.errors import InputError
from meshsweep.report import canvas
from meshsweep.report.of_sweep import write_sweep_report
from meshsweep.results.ranking import contests
from meshsweep.results.tree import Tree
from meshsweep.spec.settings.config import Config
from meshsweep.spec.settings.validation import validate
from meshsweep.spec.tables.csv_files import to_csv, write_run_table
from meshsweep.studies.search import best_layouts

HOSTILE = "<img src=x onerror=alert(1)></script>$a^$"


def row_of(name, rate, **more):
    return {"model": "m", "run_name": name, "gpus": 2, "dp": 2, "status": "completed", "tok/s/gpu": rate} | more


def report_of(project, rows, **options):
    write_run_table(project.folder / "runs.csv", rows)
    return api.report(project.folder / "runs.csv", project.folder / "page.html", **options)


def llama(tp, pp=1, rate=None, gpus=16, **more):
    """A run of Llama 8B. Without a rate or a status, it was never run."""
    shape = {"num_hidden_layers": 32, "hidden_size": 4096, "num_attention_heads": 32, "num_key_value_heads": 8}
    shape |= {"intermediate_size": 14336, "vocab_size": 128256, "seq_len": 4096, "model": "8B", "trainer": "megatron"}
    layout = {"gpus": gpus, "tp": tp, "pp": pp, "micro_batch_size": 1, "global_batch_size": 64, "zero_stage": 1}
    result = {"status": "completed", "tok/s/gpu": rate, "device": "cuda"} if rate else {}
    return shape | layout | result | {"run_name": f"tp{tp}-pp{pp}-on{gpus}"} | more


def tiles(page):
    return {tile[0]: tile[1] for tile in map(str.splitlines, page.locator(".tile").all_inner_texts())}


def terms(page, within="#decision", side=0):
    """Of the time's breakdown and then the memory's."""
    tables = page.locator(f"{within} .breakdown table").evaluate_all(
        "tables => tables.map(table => [...table.querySelectorAll('tbody tr, tfoot tr')]"
        ".map(row => [...row.querySelectorAll('th, .n')].map(cell => cell.textContent)))"
    )
    return [{row[0]: float(row[1 + side].replace(",", "") or "nan") for row in table} for table in tables]


def cut_off_tables(page):
    return page.locator(".scroll:not(:has(#all-runs))").evaluate_all(
        "boxes => boxes.filter(box => box.scrollWidth > box.clientWidth).map(box => box.textContent.slice(0, 80))"
    )


def column(page, name):
    index = page.locator("#all-runs th").all_inner_texts().index(name) + 1
    return page.locator(f"#all-runs tbody tr:not([hidden]) td:nth-child({index})").all_text_contents()


def test_what_is_unsound_is_never_recommended():
    rows = [
        row_of("wrong", 9.0, parity="mismatch"),
        row_of("nan", 8.0, loss=float("nan")),
        row_of("best", 5.1),
        row_of("next", 5.0),
    ]
    (contest,) = contests(rows)
    assert (contest.best["run_name"], contest.is_clear) == ("best", False)
    assert contests([row_of("best", 6.0), row_of("next", 5.0)])[0].is_clear
    assert not contests([row_of("best", 6.0, step_time_spread=0.3), row_of("next", 5.0)])[0].is_clear


def test_sorting_filtering_and_hostile_text(project, visit, no_figures):
    rows = [
        row_of("slow", 900.0, model=HOSTILE),
        row_of("fast", 10_000.0, model=HOSTILE, imported=True),
        row_of("mid", 2000.0, model=HOSTILE),
    ]
    page = visit(
        report_of(
            project, [*rows, {"model": HOSTILE, "gpus": 2, "status": "fail", "cause": "error", "evidence": HOSTILE}]
        )
    )
    assert all(words in page.inner_text("section#answer") for words in ("fast\t10,000", HOSTILE, "imported"))
    assert HOSTILE in page.inner_text("#failures")
    page.click("#failures tbody tr")
    assert HOSTILE in page.inner_text("#run dl")
    page.keyboard.press("Escape")
    header = page.locator("#all-runs th", has_text="tok/s/gpu")
    header.click()
    assert column(page, "run_name") == ["slow", "mid", "fast", ""]
    header.click()
    assert column(page, "run_name") == ["fast", "mid", "slow", ""]
    for text, names in (("MID", ["mid"]), ("tok/s/gpu>1000 status=completed", ["fast", "mid"])):
        page.fill("#filter", text)
        assert column(page, "run_name") == names


def test_a_table_with_nothing_completed(project, visit):
    page = visit(report_of(project, [{"model": "m", "gpus": 1, "status": "oom"}]))
    assert "no layout to recommend" in page.inner_text("#answer")


def test_the_first_screen_has_the_winner_its_cost_and_the_reason(project, visit, no_figures):
    system = {"base": "h100-sxm", "gpu_hour_price": 2}
    rows = [llama(2, rate=10_000.0), llama(8, rate=6000.0), llama(1, status="oom"), llama(4, 2, status="fail")]
    page = visit(report_of(project, rows, system=system, train_tokens="864B"))
    assert page.inner_text("#decision .winner").startswith("dp 8, tp 2, micro-batch 1 x 8, zero_stage 1 measured")
    assert tiles(page).items() >= {"Days to train": "62.5", "Cost": "48,000", "Energy": "16.8 MWh"}.items()
    why = page.inner_text(".why")
    assert "66.7% faster" in why and "noise of 3%" in why and "less on tensor-parallel transfers" in why
    predicted = api.predict(project.folder / "runs.csv", system="h100-sxm")
    for side in (0, 1):
        time, memory = terms(page, side=side)
        assert time.pop("step as run") == pytest.approx(64 * 4096 / 16 / rows[side]["tok/s/gpu"], abs=0.006)
        assert time.pop("predicted step") == pytest.approx(predicted.predicted_step_time_s[side], abs=0.006)
        assert sum(time.values()) == pytest.approx(predicted.predicted_step_time_s[side], abs=0.05)
        assert memory["predicted tensors"] == pytest.approx(predicted.predicted_memory_gib[side], abs=0.06)
    assert page.locator("#decision h3 .badge").all_inner_texts() == ["predicted"] * 3
    left, right = (box.bounding_box() for box in page.locator("#decision .breakdown").all())
    assert left["y"] == right["y"] and left["y"] + left["height"] < 900
    squares = [
        [cell.split("\n")[0] for cell in row.locator("td").all_inner_texts()] for row in page.locator(".map tr").all()
    ]
    assert squares[1:] == [["out of memory", "10,000 100%", "", "6,000 60%"], ["", "", "fail", ""]]


@pytest.mark.parametrize(
    ("rates", "admission"),
    [
        ((6000.0, 9000.0), "does not explain a lead"),
        ((9000.0, 900.0), "cannot explain the rest"),
        ((9000.0, 8990.0), "overstates"),
        ((900.0, 600.0), "off the real one"),
    ],
)
def test_it_says_where_the_predictor_and_the_runs_disagree(project, visit, no_figures, rates, admission):
    rows = [llama(2, rate=rates[0]), llama(8, rate=rates[1])]
    assert admission in visit(report_of(project, rows, system="h100-sxm")).inner_text(".why")


def test_only_a_run_on_a_gpu_is_called_measured(project, visit, no_figures):
    kinds = {"imported": {"imported": True}, "CPU rehearsal": {"device": "cpu", "rehearsal": True}}
    kinds |= {"from the table": {"device": None}, "predicted": {"status": None, "tok/s/gpu": None}, "measured": {}}
    rows = [llama(2, rate=5000.0, model=kind) | more for kind, more in kinds.items()]
    page = visit(report_of(project, rows, system={"base": "h100-sxm", "gpu_hour_price": 2}, train_tokens="1T"))
    for kind in kinds:
        page.select_option("#model", kind)
        assert page.inner_text("#decision .winner .badge") == kind
        assert ("Cost" in tiles(page)) == ("predicted step" in terms(page)[0]) == (kind != "CPU rehearsal")


def test_a_choice_filters_the_page(project, visit, no_figures):
    rows = [llama(tp, rate=1000.0 * tp + gpus, gpus=gpus, model=m) for m in "ab" for gpus in (8, 16) for tp in (2, 4)]
    rows += [llama(1, status="oom", gpus=8, model="a"), llama(8, rate=7.0, gpus=32, model="b")]
    page = visit(report_of(project, rows))
    page.select_option("#gpus", "16")
    assert column(page, "model") == ["a", "a", "b", "b"] and not page.is_visible("#failures tbody tr")
    page.select_option("#model", "a")
    assert page.locator("#gpus option").all_inner_texts() == ["All", "8", "16"]
    assert tiles(page)["Tokens/s per GPU"] == "4,016" and page.locator(".answer tbody tr:visible").count() == 1
    page.fill("#filter", "tp=2")
    assert column(page, "run_name") == ["tp2-pp1-on16"]
    page.select_option("#gpus", "")
    page.locator(".answer tbody tr").first.click()
    assert tiles(page)["Tokens/s per GPU"] == "4,008" and page.is_visible("#failures tbody tr")


def test_a_run_opens_to_its_evidence_and_a_command_that_a_shell_reads_back(project, visit, no_figures):
    name = "it's $(a) run"
    rows = [
        llama(2, rate=9.0, run_name=name, hosts="node[1-2]"),
        llama(4, trainer="native"),
        llama(8),
        llama(8, model="b"),
    ]
    page = visit(report_of(project, rows, system="h100-sxm"))
    page.click("#all-runs th >> text=tp")
    page.click("#all-runs th >> text=tp")
    chosen = [[name], ["tp4-pp1-on16", "--trainer", "megatron"], ["3"], ["4"]]
    for number, words in enumerate(chosen):
        page.press(f"#all-runs [data-run='{number}']", "Enter")
        assert shlex.split(page.inner_text("#run pre")) == [
            "meshsweep",
            "export",
            "runs.csv",
            "--run",
            *words,
            *("--system", "h100-sxm"),
            "-o",
            "job",
        ]
        assert ("node[1-2]" in page.inner_text("#run dl")) == (number == 0)
        assert terms(page, "#run")[0]["tensor-parallel transfers"] > 0
        page.keyboard.press("Escape")


@pytest.mark.slow
def test_a_table_of_predictions_on_two_systems(project, visit):
    experts = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 2048, "ep": 4, "gpus": 32}
    layouts = [llama(2, **experts), llama(4, **experts), llama(1, **experts | {"ep": 1, "micro_batch_size": 2})]
    write_run_table(project.folder / "plan.csv", [row | {"system": s} for s in ("h100-sxm", "b200") for row in layouts])
    table = api.predict(project.folder / "plan.csv").assign(days_to_train=12.0, cost_to_train=345.0)
    page = visit(api.report(table, project.folder / "page.html"))
    assert "None was measured" in page.inner_text("#answer") and page.locator("figure").count()
    for index, (_, rows) in enumerate(table.groupby("system", sort=False)):
        page.select_option("#case", index=index)
        fastest = rows[rows.predicted_fits]["predicted_tok/s/gpu"].max()
        assert (
            tiles(page).items() >= {"Tokens/s per GPU": f"{fastest:,.0f}", "Days to train": "12", "Cost": "345"}.items()
        )
        assert ("predicted too large" in page.inner_text("#map")) == (index == 0)
    page.select_option("#case", index=0)
    assert terms(page)[0]["experts"] > 0 and terms(page)[0]["expert-parallel transfers"] > 0
    assert not cut_off_tables(page)


def test_terms_of_another_fit_are_not_shown(project, visit, no_figures):
    slower = {"base": "h100-sxm", "peak_tflops": 500}
    write_run_table(project.folder / "plan.csv", [llama(2), llama(4)])
    table = api.predict(project.folder / "plan.csv", system=slower)
    page = visit(api.report(table, project.folder / "page.html"))
    assert terms(page)[0] == {} and "Give the file that made them" in page.inner_text("#decision")
    assert terms(visit(api.report(table, project.folder / "page.html", system=slower)))[0]["matrix multiplies"] > 0


def test_a_result_wins_over_a_faster_prediction_which_is_named(project, visit, no_figures):
    page = visit(report_of(project, [llama(8, rate=3000.0), llama(2)], system="h100-sxm"))
    assert tiles(page)["Tokens/s per GPU"] == "3,000" and page.inner_text(".rival .badge") == "predicted"
    assert page.locator(".map small").all_inner_texts() == ["predicted"]
    assert "was not run is predicted" in page.inner_text("#decision .warning") and "lead" not in page.inner_text(".why")


@pytest.mark.parametrize(
    ("more", "options", "message"),
    [
        ({}, {"train_tokens": "lots"}, "train_tokens: expected a whole number"),
        ({"cost_to_train": "dear"}, {}, "line 2: cost_to_train: expected a number"),
        ({"system": "b200"}, {"system": "h200"}, "h200 is none of them"),
    ],
)
def test_bad_input(project, more, options, message):
    with pytest.raises(InputError, match=message):
        report_of(project, [llama(2) | more, llama(4, system="h100-sxm")], **options)


def test_a_marker_at_the_end_of_an_axis_is_whole():
    figure, (axes,) = canvas.panels()
    (line,) = axes.plot([100, 101], [50, 51], "o")
    axes.set(xlim=0, ylim=0)
    canvas.finish(figure, "", "", "")
    assert axes.bbox.contains(*line.get_window_extent().max)


def test_a_study_s_page_names_its_model_and_system_and_shows_every_column(project, visit):
    study = {"model": "llama-8B", "seq_len": 4096, "global_batch_size": 64, "gpus": [16], "train_tokens": "1T"}
    figures = {"gpu_hour_price": 2, "gpu_mtbf_hours": 5000, "checkpoint_s": 60}
    config = validate(Config, {"studies": {"a": study | {"strategies": "1d", "system": {"base": "h200"} | figures}}})
    tree, checked = Tree(project.results), config.studies["a"]
    tree.study("a").mkdir(parents=True)
    best = next(best_layouts(checked, checked.system, [{}], 16))
    (tree.study("a") / "best.csv").write_text(to_csv([best], list(best)))
    write_sweep_report(tree, config)
    page = visit(tree.report)
    assert page.inner_text(".source") == "Predictions for llama-8B on h200."
    assert "cost_to_train" in page.inner_text("#study-0") and not cut_off_tables(page)


@pytest.mark.slow
def test_the_playbook(project, visit, data):
    project.meshsweep("report", data / "runs/playbook-h100.csv", "-o", "page.html", "--train-tokens", "1T")
    answer = visit(project.folder / "page.html").inner_text("#answer")
    assert "43.9%" in answer and "Days to train" in answer
    assert "does not say on what device" in answer


@pytest.mark.slow
def test_both_reports_of_the_demo(demo, visit):
    page = visit(demo.results / "report.html")
    assert "CPU ranks" in page.inner_text("#answer") and not cut_off_tables(page)
    assert terms(page)[0]["predicted step"] > 0
    names = {
        "best_mfu",
        "scaling",
        "axis_effects",
        "throughput_and_memory",
        "memory_frontier",
        "step_breakdown",
        "predicted_and_measured",
        "network",
    }
    assert {figure.get_attribute("id") for figure in page.locator("figure:visible").all()} == names
    assert {path.stem for path in (demo.results / "figures").glob("*.png")} == names
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 500)")
    demo.call("snakemake", "--report", demo.folder / "all.html", "--config", f"results={demo.results}", cwd=ROOT)
    page = visit(demo.folder / "all.html")
    page.get_by_text("Summaries", exact=True).last.wait_for()
    assert all(name in page.content() for name in ("global_summary.csv", "best_mfu.png", "report.html"))
