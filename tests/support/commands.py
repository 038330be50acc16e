"""The command line in this process, for what needs no model. It never starts a daemon."""

from unittest.mock import patch

from click.testing import CliRunner

from spectune.tuner.cli.entry import cli


def invoke(*words, **variables):
    """Click's result. Its `config` is what a daemon would have been started with."""
    with (
        patch("spectune.tuner.server.launch.launch") as launch,
        patch("spectune.tuner.util.logs.configure"),
    ):
        ended = CliRunner().invoke(cli, list(map(str, words)), env=variables)
    ended.config = launch.call_args.args[0] if launch.called else None
    return ended


def served_config(*words, **variables):
    ended = invoke(*words, **variables)
    if ended.exception:
        raise ended.exception
    return ended.config
