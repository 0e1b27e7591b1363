import gzip
import json
from pathlib import Path

import jaxformer


def test_a_trace_holds_the_steps_that_were_asked_for_and_changes_no_weight(tiny):
    traced = jaxformer.train(tiny | {"log.profile": [3, 4]}, "traced")
    (file,) = Path("traced/profile").rglob("*.trace.json.gz")
    events = json.loads(gzip.decompress(file.read_bytes()))["traceEvents"]
    assert sorted(int(event["args"]["step_num"]) for event in events if "step_num" in event.get("args", {})) == [3, 4]
    assert traced["params_sha256"] == jaxformer.train(tiny, "plain")["params_sha256"]
