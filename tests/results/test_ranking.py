"""Which runs compete, and how repeats count."""

from dataclasses import replace

import pytest

from meshsweep.results.comparison import compare
from meshsweep.results.ranking import contests
from meshsweep.results.words import workload_titles
from meshsweep.search.suggestion import suggestions
from meshsweep.spec.layout import Layout
from meshsweep.spec.models.families import PRESETS
from meshsweep.spec.run import Run, contest_of, rates
from meshsweep.spec.settings.system import load_system

RUN = Run(PRESETS["llama-1B"], Layout(dp=2, batch_accumulation_per_replica=2), 1024, experiment="a", model="a")
OTHER_LAYOUT = RUN.with_layout(Layout(tp=2, batch_accumulation_per_replica=4))


def measured(run, step_time_s):
    return run.to_row() | rates(run, step_time_s, 100) | {"status": "completed"}


@pytest.mark.parametrize(
    "change",
    [{"intermediate_size": 4096}, {"num_key_value_heads": 4}, {"head_dim": 32}, {"tie_word_embeddings": False}],
    ids=lambda change: next(iter(change)),
)
def test_two_shapes_with_one_name_never_compete(change):
    other = replace(RUN, shape=replace(RUN.shape, **change))
    found = contests([measured(RUN, 2), measured(other, 1), measured(OTHER_LAYOUT, 1.5)])
    assert [[row["step_time_s"] for row in contest.ranking] for contest in found] == [[1.5, 2], [1]]
    assert contest_of(RUN) == contest_of(OTHER_LAYOUT) != contest_of(other)
    ((name, value),) = change.items()
    assert workload_titles(found) == [f"a, {name} {getattr(RUN.shape, name)}", f"a, {name} {value}"]


def test_the_ranking_and_a_comparison_both_take_the_median_of_repeats():
    repeats = [measured(replace(RUN, repeat=number), time_s) for number, time_s in enumerate([1.3, 1.0, 1.25])]
    (pooled,) = contests(repeats)[0].ranking
    assert {name: pooled[name] for name in ("step_time_s", "tok/s/gpu", "mfu")} == pytest.approx(
        {name: repeats[2][name] for name in ("step_time_s", "tok/s/gpu", "mfu")}
    )
    assert pooled["run_name"] == RUN.name
    (change,), *counts = compare(repeats, [measured(RUN, 2.5)])
    assert (change["change"], change["change_pct"], counts) == ("slower", pytest.approx(-50), [1, 0, 0])
    assert change["noise_pct"] == pytest.approx(100 * pooled["step_time_spread"])


def test_suggestions_take_turns_among_a_model_s_sequence_lengths():
    candidates = [replace(run, seq_len=seq_len) for seq_len in (1024, 8192) for run in (RUN, OTHER_LAYOUT)]
    system = load_system("h100-sxm")
    assert [candidates[index].seq_len for index in suggestions(candidates, [], system, 2).indices] == [1024, 8192]
    (index,) = suggestions(candidates, [(RUN, measured(RUN, 0.1))], system, 1).indices
    assert candidates[index].seq_len == 8192
