"""No part of a secret is shown or stored, however a job colours it or its output is cut."""

import contextlib
import math
import os
import types
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from airflow_provider_distjob.frameworks.layout import Process
from airflow_provider_distjob.lifecycle.logs.processor import LogProcessor
from airflow_provider_distjob.lifecycle.progress import Progress
from airflow_provider_distjob.runtime.agent.child import ChildProcess
from airflow_provider_distjob.runtime.protocol import environment, messages
from airflow_provider_distjob.runtime.protocol.errors import describe_exception
from airflow_provider_distjob.runtime.protocol.lines import MAX_LINE_BYTES
from airflow_provider_distjob.runtime.protocol.redaction import Redactor, job_redactor
from airflow_provider_distjob.spec.status import ReplicaStatus

NONCE = "0123456789ab"
# Nothing else in these tests has these letters, so a single one in the output is a leak.
LETTERS = "QZÄ漢"
CODES = ["\x1b[31m", "\x1b[0m", "\x1b[38;5;208m", "\x1b(B", "\x1b[2K", "\x1b]8;;http://a\x1b\\", "\x07", "\x00"]
CODES += ["\x1b7", "\x1bM"]


@contextlib.contextmanager
def job_with(secret):
    with mock.patch.dict(os.environ, {environment.SECRET_NAMES: "TOKEN", "TOKEN": secret}):
        job_redactor.cache_clear()
        yield
    job_redactor.cache_clear()


def failed_rank():
    log = []
    return ChildProcess(Process(["train"], {}, 0), NONCE, types.SimpleNamespace(write=log.append)), log


def log_of(child, log):
    child.labeller.flush()
    child.note_exit(1, stopped=False)
    child.announce_exit()
    return b"".join(log)


def shown_and_stored(log, secrets=()):
    shown, progress = [], Progress()
    task_log = types.SimpleNamespace(info=lambda _, label, text: shown.append(text))
    processor = LogProcessor(NONCE, progress, Redactor(secrets), task_log, None)
    processor.process(ReplicaStatus(name="worker-0"), log.splitlines(keepends=True), None)
    return "".join(shown), progress.model_dump_json()


@st.composite
def coloured_secrets(draw):
    secret = draw(st.text(LETTERS, min_size=5, max_size=12))
    return secret, "".join(letter + "".join(draw(st.lists(st.sampled_from(CODES), max_size=2))) for letter in secret)


@given(coloured_secrets(), st.sampled_from([0, 1, MAX_LINE_BYTES - 20]), st.sampled_from(["\n", "\r\n", ""]), st.data())
def test_a_secret_is_masked_whatever_its_escape_codes_and_wherever_it_is_cut(secrets, before, ending, data):
    secret, coloured = secrets
    pieces, rest = [b"x" * before + b"<"], coloured.encode()
    while rest:
        size = data.draw(st.integers(1, 20))
        pieces, rest = [*pieces, rest[:size]], rest[size:]
    with job_with(secret):
        child, log = failed_rank()
        for piece in [*pieces, b">" + b"y" * before]:
            child.labeller.take(piece)
            between = data.draw(st.sampled_from(["nothing", "a pause", "a message"]))
            if between == "a pause":
                child.labeller.flush_if_stale(math.inf)
            elif between == "a message":
                child.labeller.take(messages.encode(NONCE, "joined", {})[0])
        child.labeller.take(ending.encode())
        log = log_of(child, log)
    shown, stored = shown_and_stored(log)
    assert not set(LETTERS) & set(log.decode() + shown + stored)
    assert shown == f"{'x' * before}<***>{'y' * before}"


@given(coloured_secrets())
def test_the_task_masks_what_a_job_has_not(secrets):
    secret, coloured = secrets
    child, log = failed_rank()
    child.labeller.take(f"ValueError: {coloured}\n".encode())
    child.labeller.take(messages.encode(NONCE, "report", {"rank": 0, "step": 1, "metrics": {coloured: coloured}})[0])
    shown, stored = shown_and_stored(log_of(child, log), [secret])
    assert not set(LETTERS) & set(shown + stored)
    assert "ValueError: ***" in stored


@pytest.mark.parametrize("kind", [ValueError, KeyError])
@given(coloured_secrets(), st.integers(460, 500))
def test_an_exception_is_masked_before_it_is_shortened(kind, secrets, before):
    secret, coloured = secrets
    # KeyError shows the repr of its text, in which the codes are spelled out.
    text = coloured if kind is ValueError else f"{secret[:2]}\x1b[1m{secret[2:]}"
    with job_with(secret):
        described = describe_exception(kind("x" * before + text + "y" * 900))
    assert not set(LETTERS) & set("".join(described.values()))


def test_text_that_only_begins_like_a_secret_is_shown_in_the_end_and_other_text_keeps_its_colours():
    with job_with("QQZZQ"):
        child, log = failed_rank()
        child.labeller.take(b"\x1b[1mbold\x1b[0m\nloading QQ")
        child.labeller.flush_if_stale(math.inf)
        assert b"".join(log).replace(messages.rank_tag(NONCE, 0), b"") == b"\x1b[1mbold\x1b[0m\nloading \n"
        assert shown_and_stored(log_of(child, log))[0] == "boldloadingQQ"
