"""A result is kept whole, or refused with a remedy."""

import collections
import dataclasses
import datetime
import decimal
import sqlite3

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.sparse
import scipy.stats
import torch

from airflow_provider_distjob.runtime.protocol.jsonable import NotJsonError, TooManyValuesError, to_jsonable
from airflow_provider_distjob.spec.pool import PoolOptions

Scores = collections.namedtuple("Scores", "loss accuracy")
RECORDS = np.array([(1, (0.5, 1.5))], dtype=[("id", "i4"), ("box", "f4", 2)])
INSTANT = "2026-01-02T03:04:05.000000006"


@dataclasses.dataclass
class ModelOutput(collections.OrderedDict):
    loss: float | None = None


def model_output():
    output = ModelOutput(0.5)
    output["extra"] = 1
    return output


def database_row():
    connection = sqlite3.connect(":memory:")
    connection.row_factory = sqlite3.Row
    return connection.execute("select 1 as id").fetchone()


KEPT = {
    "labelled series": (pd.Series({"cat": 0.5, "dog": 1.0}), {"cat": 0.5, "dog": 1.0}),
    "series of counts": (pd.Series([1, 1, 0]).value_counts(), {"1": 2, "0": 1}),
    "part of a series": (pd.Series([5, 6, 7])[1:], {"1": 6, "2": 7}),
    "unlabelled series": (pd.Series([5, 6]), [5, 6]),
    "series by date": (pd.Series([1], pd.to_datetime(["2026-01-02"])), {"2026-01-02T00:00:00": 1}),
    "series of times": (pd.Series(pd.to_datetime([INSTANT, None])), [INSTANT, None]),
    "index": (pd.Index(["a", "b"], name="column"), ["a", "b"]),
    "categorical": (pd.Categorical(["b", "a"]), ["b", "a"]),
    "named tuple": (Scores(0.5, 1), {"loss": 0.5, "accuracy": 1}),
    "torch's named tuple": (torch.tensor([[1, 3]]).max(1), {"values": [3], "indices": [1]}),
    "torch's size": (torch.Size([2, 3]), [2, 3]),
    "database row": (database_row(), {"id": 1}),
    "model output": (model_output(), {"loss": 0.5, "extra": 1}),
    "structured array": (RECORDS, [{"id": 1, "box": [0.5, 1.5]}]),
    "record": (RECORDS.view(np.recarray)[0], {"id": 1, "box": [0.5, 1.5]}),
    "masked array": (np.ma.array([1, 2], mask=[0, 1]), [1, None]),
    "masked records": (np.ma.array([(1, 2)], dtype="i4,i4", mask=[(0, 1)]), [{"f0": 1, "f1": None}]),
    "nanoseconds": (np.array([[INSTANT, "NaT"]], "datetime64[ns]"), [[INSTANT, None]]),
    "one instant": (np.datetime64(INSTANT), INSTANT),
    "days": (np.array(["2026-01-02"], "datetime64[D]"), ["2026-01-02"]),
    "empty rows": (np.zeros((2, 0)), [[], []]),
    "empty vector": (torch.zeros(0), []),
    "arrow structs": (pa.array([{"a": 1}]), [{"a": 1}]),
    "keys that are not text": ({True: 1, None: 2, 2.5: 3}, {"True": 1, "None": 2, "2.5": 3}),
}

REFUSED = {
    "data frame": (pd.DataFrame({"a": [1]}), "Use its to_dict()"),
    "repeated labels": (pd.Series([1, 2], ["a", "a"]), "has the keys 'a' and 'a'"),
    "labels of two levels": (pd.Series({("a", "b"): 1}), "has the key ('a', 'b')"),
    "named levels": (pd.MultiIndex.from_tuples([(1, 2)], names=["x", "y"]), "has the names ['x', 'y']"),
    "keys that collide": ({1: "a", "1": "b"}, "has the keys 1 and '1'"),
    "None and its text": ({None: "a", "None": "b"}, "has the keys None and 'None'"),
    "no rows": (np.zeros((0, 4)), "has the shape (0, 4)"),
    "no rows in a tensor": (torch.zeros(2, 0, 4), "has the shape (2, 0, 4)"),
    "duration": (np.array([1], "timedelta64[ns]"), "whose unit JSON would lose"),
    "timedelta": (datetime.timedelta(1), "Use its total_seconds()"),
    "long double": (np.longdouble(1), "Use float() or str()"),
    "sparse tensor": (torch.eye(2).to_sparse(), "to_dense()"),
    "sparse matrix": (scipy.sparse.csr_matrix((2, 2)), "Use its toarray()"),
    "sparse dict": (scipy.sparse.dok_array((2, 2)), "Use its toarray()"),
    "arrow table": (pa.table({"a": [1]}), "Use its to_pylist()"),
    "set": ({1}, "Use sorted()"),
    "decimal": (decimal.Decimal("0.1"), "Use float() or str()"),
}


@pytest.mark.parametrize("case", KEPT)
def test_a_value_keeps_its_labels_and_shape(case):
    value, expected = KEPT[case]
    assert to_jsonable(value, "result") == expected


@pytest.mark.parametrize("case", REFUSED)
def test_a_value_that_would_lose_something_is_refused_with_a_remedy(case):
    value, complaint = REFUSED[case]
    with pytest.raises(NotJsonError, match=r"^result\['a'\] ") as refusal:
        to_jsonable({"a": value}, "result")
    assert complaint in str(refusal.value)


def test_a_statistical_result_keeps_the_fields_that_unpacking_it_leaves_out():
    fit = scipy.stats.linregress([0, 1, 2], [0, 1, 3])
    assert to_jsonable(fit, "result")["intercept_stderr"] == fit.intercept_stderr


def test_a_large_series_is_refused_before_it_is_read():
    with pytest.raises(TooManyValuesError):
        to_jsonable(pd.Series([{1}] * 20)[1:], "result", max_values=10)


def test_a_pools_items_are_taken_by_position():
    assert PoolOptions(items=[Scores(0.5, 1)]).items == [[0.5, 1]]
    assert PoolOptions(items=pd.Series({"a": 5, "b": 6})).items == [5, 6]
