"""Warnings, notes and progress lines are printed, until a program redirects the logger."""

import io
import logging

from hetps._core import log
from hetps._core.errors import warn


def test_every_record_is_printed_once_whatever_the_root_logger_has(capsys, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [logging.StreamHandler()])
    warn("the disk is 99% full")
    logging.getLogger("hetps").info("%d ranks share a core", 2)
    log.progress.info(" 50%")
    errors = "hetps: warning: the disk is 99% full.\nhetps: 2 ranks share a core.\n"
    assert capsys.readouterr() == (" 50%\n", errors)


def test_a_program_can_send_the_records_elsewhere(capsys, monkeypatch):
    handler = logging.StreamHandler(text := io.StringIO())
    monkeypatch.setattr(logging.getLogger("hetps"), "handlers", [handler])
    warn("late")
    log.progress.info("half")
    assert text.getvalue() == "late\nhalf\n"
    assert capsys.readouterr() == ("", "")
