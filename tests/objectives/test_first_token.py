"""model.first_token opens each target, and so takes one of its row's places."""

import pytest
from support import tiny_fields
from tasks import write

from jaxformer.reporting.inspection.data import training_features
from jaxformer.training.inputs import corpus_of
from jaxformer.training.resolve import resolve


def corpus(objective, records, **more):
    fields = {"model.family": "encoder_decoder", "objective.name": objective, "tokenizer.kind": "byte"}
    return corpus_of(*resolve(tiny_fields(write("records.jsonl", records)) | fields | more))


@pytest.mark.parametrize(("first_token", "letters", "cut"), [(None, 15, 0), (5, 14, 0), (5, 15, 1), (5, 16, 2)])
def test_a_target_that_the_first_token_pushes_out_of_its_row_counts_as_cut(first_token, letters, cut):
    records = [{"source": str(n), "target": "a" * letters} for n in range(60)]
    made = corpus("seq2seq", records, **{"data.seq_len": 16, "model.first_token": first_token})
    (example,) = made.task.config.objective.name.examples(records[0], made.task)
    assert example.cut == cut
    assert (training_features(made, 0)["targets"][0, -1] == made.tokenizer.eos) == (not cut)
