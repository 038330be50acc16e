"""One subcommand a file."""

from spectune.tuner.commands import bench, best, calibrate, pull, record, replay, serve

COMMANDS = [
    serve.serve,
    best.best,
    pull.pull,
    calibrate.calibrate,
    bench.bench,
    record.record,
    replay.replay,
]
