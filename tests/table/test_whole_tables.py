"""Any table goes through every command that passes rows on, and comes back whole."""

import csv
import io
import warnings

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

from meshsweep.cli.main import app
from meshsweep.errors import InputError, InputWarning
from meshsweep.spec.tables.csv_files import to_csv
from meshsweep.table.run_table import read_run_table

RUN = {"num_hidden_layers": 2, "hidden_size": 64, "num_attention_heads": 4, "intermediate_size": 128}
RUN |= {"vocab_size": 256, "seq_len": 16, "dp": 2, "micro_batch_size": 1, "batch_accumulation_per_replica": 2}
NAMES = st.sampled_from(["total", "Average", "sum", "NA", "nan", "007", "1,5", "=1+1", "a;b;c", "dp", "é"])
NOTES = st.text(st.sampled_from("a1,;\t\"'\n=-. é"), max_size=40).map(str.strip) | st.just("x\n" + "1," * 20 + "1")


def command(*arguments):
    done = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done


def saved(rows, delimiter):
    """As a spreadsheet would, with decimal commas where semicolons separate the cells."""
    header, *lines = csv.reader(io.StringIO(to_csv(rows, list(rows[0]))))
    place, text = header.index("step_time_s"), io.StringIO()
    for cells in lines if delimiter == ";" else ():
        cells[place] = cells[place].replace(".", ",")
    csv.writer(text, delimiter=delimiter).writerows([header, *lines])
    return text.getvalue()


# Shrinking a failure would take minutes.
@settings(max_examples=12, phases=[Phase.generate])
@given(st.lists(st.tuples(NAMES, st.integers(1, 99_999), NOTES), min_size=1, max_size=4), st.sampled_from(",;"))
@pytest.mark.slow
def test_every_command_gives_back_every_row(tmp_path_factory, cells, delimiter):
    folder = tmp_path_factory.mktemp("whole")
    rows = [
        {"experiment": name, **RUN, "micro_batch_size": size, "step_time_s": ms / 1000, "notes": note}
        for size, (name, ms, note) in enumerate(cells, 1)
    ]
    table = folder / "saved.csv"
    table.write_text(saved(rows, delimiter))
    for step, name in enumerate(("predict", "import", "predict", "import")):
        command(name, table, "--system", "h100-sxm", "-o", table := folder / f"{step}.csv")
        back = read_run_table(table).checked().rows
        assert [{name: row.get(name, "") for name in rows[0]} for row in back] == rows
    command("compare", folder / "saved.csv", table, "-o", folder / "changes.csv")
    assert "slower" not in (folder / "changes.csv").read_text()


@pytest.mark.slow
def test_a_dry_run_and_a_report_keep_a_run_named_total(tmp_path):
    rows = [{"experiment": name, **RUN, "step_time_s": 1.425} for name in ("total", "average")]
    (tmp_path / "saved.csv").write_text(saved(rows, ";"))
    command("dry-run", tmp_path / "saved.csv", "-o", tmp_path / "dry.csv")
    back = read_run_table(tmp_path / "dry.csv").checked().rows
    assert [{name: row[name] for name in rows[0]} for row in back] == rows
    command("report", tmp_path / "dry.csv", "-o", tmp_path / "page.html")
    assert "average" in (tmp_path / "page.html").read_text()


def read(tmp_path, text, **options):
    (tmp_path / "runs.csv").write_text(text)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", InputWarning)
        return read_run_table(tmp_path / "runs.csv", **options).rows, [str(each.message) for each in caught]


@pytest.mark.parametrize("last", ["Total,,,3.5", "Sum:,6,3,3.5", ",Average,,1.75"])
def test_a_row_of_totals_is_left_out_aloud(tmp_path, last):
    rows, (warning,) = read(tmp_path, f"model,dp,tp,step_time_s\na,2,1,1.5\nb,4,2,2.0\n{last}\n")
    assert len(rows) == 2 and "line 4" in warning


def test_a_time_that_is_unclear_stays_so(tmp_path):
    rows, _ = read(tmp_path, "dp;step_time_s\n1;1.425\n", ignoring_results=True)
    (tmp_path / "ours.csv").write_text(to_csv(rows, list(rows[0])))
    with pytest.raises(InputError, match=r"expected a number, not '1\.425"):
        read_run_table(tmp_path / "ours.csv").checked()


def test_a_setting_that_no_column_describes_is_named_and_doubted(tmp_path):
    rows, said = read(tmp_path, "dp,step_time_s,lora_r,use_liger,owner\n1,2.5,16,True,me\n1,2.5,0,True,me\n")
    assert ["LoRA" in row.get("doubt", "") for row in rows] == [True, False]
    assert "ours for that is lora_rank" in said[0] and "q_lora_rank" not in said[0] and said[1].endswith(": use_liger")


def test_own_words_in_a_column_of_ours_are_kept_and_doubted(tmp_path):
    rows, said = read(tmp_path, "dp,step_time_s,optimizer,offload\n1,2,Adam,False\n1,2,lion,none\n1,2,Muon,True\n")
    assert [(row.get("optimizer"), row.get("own_optimizer"), row.get("own_offload")) for row in rows] == [
        (None, None, None),
        (None, "lion", None),
        ("muon", None, "True"),
    ]
    assert [bool(row.get("doubt")) for row in rows] == [False, True, True] and len(said) == 2
