import ast
import datetime
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from airflow_provider_distjob import frameworks, runtime
from airflow_provider_distjob.runtime.protocol import messages
from airflow_provider_distjob.runtime.protocol.jsonable import NotJsonError, to_jsonable
from airflow_provider_distjob.runtime.protocol.lines import MAX_LINE_BYTES, LineSplitter

NONCE = "0123456789ab"


def test_outside_a_job_it_is_rank_0_of_1_and_prints_nothing(capfd):
    runtime.report(step=1, loss=0.5)
    runtime.set_result(1)
    assert (runtime.rank(), runtime.world_size(), runtime.local_rank(), runtime.is_master()) == (0, 1, 0, True)
    assert runtime.checkpoint_dir().is_dir()
    assert runtime.checkpoint_dir() == runtime.checkpoint_dir()
    assert capfd.readouterr().out == ""


def test_what_ships_imports_only_the_standard_library_and_parses_as_python_3_9():
    for package in (runtime, frameworks):
        for path in Path(package.__file__).parent.rglob("*.py"):
            allowed = ["obstore", "certifi"] if path.name == "bucket.py" else ["ray"]
            if path.parent.name == "loop" and path.name != "elastic_loop.py":
                allowed = ["torch"]
            if path.parent.name == "data" or path.name == "actor_data.py":
                allowed += ["pyarrow", "numpy", "pandas"]
            for node in ast.walk(ast.parse(path.read_text(), feature_version=(3, 9))):
                if isinstance(node, ast.Import | ast.ImportFrom):
                    module = node.module if isinstance(node, ast.ImportFrom) else node.names[0].name
                    assert module.partition(".")[0] in {*sys.stdlib_module_names, "airflow_provider_distjob", *allowed}


def test_common_values_become_json():
    value = {np.int64(1): np.float32(0.5), "a": np.eye(2), "d": datetime.date(2026, 1, 2), "p": Path("/x"), "t": (1,)}
    assert to_jsonable(value, "x") == {"1": 0.5, "a": [[1, 0], [0, 1]], "d": "2026-01-02", "p": "/x", "t": [1]}


def test_what_is_not_json_is_named():
    loop = []
    loop.append(loop)
    for value, complaint in [({"loss": float("nan")}, r"x\['loss'\] is nan"), ([b""], "bytes"), (loop, "holds itself")]:
        with pytest.raises(NotJsonError, match=complaint):
            to_jsonable(value, "x")


def test_a_result_beyond_the_limit_is_refused():
    with pytest.raises(ValueError, match="the limit is 1,048,576"):
        runtime.set_result("x" * 1024 * 1024)


def received(lines):
    decoder = messages.Decoder(NONCE)
    frames = filter(None, (decoder.parse(line).frame for line in lines))
    return list(filter(None, map(decoder.assemble, frames)))


@given(st.text(), st.integers(1, 3000), st.binary(), st.integers(0, 30_000), st.integers(1, 5000))
def test_a_message_survives_any_output_around_it_and_any_reads(text, times, noise, unfinished, read_size):
    body = {"value": text[:10] * times}
    frames = messages.encode(NONCE, "result", body)
    assert max(map(len, frames)) < messages.MAX_FRAME_BYTES
    stream = b"".join(noise + b"x" * unfinished + frame for frame in frames[:2]) + b"".join(frames[2:])
    splitter, step = LineSplitter(), max(read_size, len(stream) // 200)
    lines = [line for start in range(0, len(stream), step) for line in splitter.feed(stream[start : start + step])]
    assert received(lines) == [body]


def test_a_damaged_or_foreign_message_is_not_taken():
    frames = messages.encode(NONCE, "result", {"value": "x" * 10_000})
    assert received([frames[0], frames[1].replace(b"xx", b"xy", 1), frames[2]]) == []
    assert received([frames[0], frames[2]]) == []
    assert received(messages.encode("ba9876543210", "result", {"value": 1})) == []


def test_an_endless_line_is_cut_between_characters():
    splitter, data = LineSplitter(), "a漢😀".encode() * 50_000
    lines = [line for start in range(0, len(data), 4099) for line in splitter.feed(data[start : start + 4099])]
    assert max(map(len, lines)) <= MAX_LINE_BYTES + 1
    assert "".join(line.decode().rstrip("\n") for line in lines + splitter.flush()) == data.decode()


@pytest.mark.parametrize("weights", [np.broadcast_to(0.5, (10**6, 10**6)), range(10**12)], ids=["array", "sequence"])
def test_a_result_that_no_memory_could_hold_as_json_is_refused_too(weights):
    with pytest.raises(ValueError, match=r"the limit is 1,048,576\. Write it to"):
        runtime.set_result({"weights": weights})
