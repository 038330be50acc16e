"""One subcommand a file."""

from spectune.tuner.cli.commands import (
    bench,
    best,
    calibrate,
    completion,
    control,
    datastore,
    doctor,
    head,
    pull,
    record,
    replay,
    serve,
    status,
    worker,
)

COMMANDS = [
    serve.serve,
    status.status,
    control.freeze,
    control.unfreeze,
    control.reset,
    best.best,
    pull.pull,
    datastore.datastore,
    head.head,
    calibrate.calibrate,
    doctor.doctor,
    worker.worker,
    bench.bench,
    record.record,
    replay.replay,
    completion.completion,
]
