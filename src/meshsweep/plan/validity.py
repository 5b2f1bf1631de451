"""Which runs can work, under any trainer."""

from meshsweep.spec.experiment import Experiment
from meshsweep.spec.rules import Rule
from meshsweep.trainers import find_trainer

RULES = (
    Rule("the GPUs must spread evenly over the nodes", lambda run: run.layout.gpus % run.nnodes == 0),
    Rule("tp must divide the attention heads", lambda run: run.shape.num_attention_heads % run.layout.tp == 0),
    Rule("tp must divide the key-value heads", lambda run: run.shape.num_key_value_heads % run.layout.tp == 0),
    Rule("tp must divide the feed-forward size", lambda run: run.shape.intermediate_size % run.layout.tp == 0),
    Rule("tp must divide the vocabulary", lambda run: run.shape.vocab_size % run.layout.tp == 0),
    Rule(
        "tp_mode reduce_scatter needs tp to divide the sequence",
        lambda run: not run.layout.sequence_parallel or run.seq_len % run.layout.tp == 0,
    ),
    Rule(
        "every pipeline stage needs a layer",
        lambda run: run.layout.pp * run.layout.virtual_stages <= run.shape.num_hidden_layers,
    ),
)

_TP_WITHIN_NODE = Rule(
    "a TP group would span nodes (tp_within_node)", lambda run: run.layout.gpus // run.nnodes % run.layout.tp == 0
)


def rules_for(experiment: Experiment) -> tuple[Rule, ...]:
    is_within_node = experiment.tp_within_node
    if is_within_node is None:
        is_within_node = not (experiment.tp and experiment.tp.listed)
    own = find_trainer(experiment.trainer).rules(experiment.trainer_options)
    return (*RULES, *([_TP_WITHIN_NODE] if is_within_node else []), *own)
