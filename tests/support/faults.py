"""The real program, with a fault that a test switches on by making a file in its folder.

Run as `python faults.py serve ...`. Each fault lasts as long as its file, and says that it has
begun by making another, with `.begun` added to the name.
"""

import subprocess
import sys
import time
from pathlib import Path

FAULTY = [sys.executable, "-P", __file__]


def hanging(function, name):
    def wrapper(*arguments, **options):
        while Path(name).exists():
            Path(f"{name}.begun").touch()
            time.sleep(0.02)
        return function(*arguments, **options)

    return wrapper


def slowed(function, name):
    def wrapper(*arguments, **options):
        if Path(name).exists():
            time.sleep(0.05)
        return function(*arguments, **options)

    return wrapper


def failing_once(function, name):
    def wrapper(*arguments, **options):
        if Path(name).exists():
            Path(name).unlink()
            raise RuntimeError(name)
        return function(*arguments, **options)

    return wrapper


def failing(function, name, error):
    def wrapper(*arguments, **options):
        if Path(name).exists():
            raise error
        return function(*arguments, **options)

    return wrapper


def leaking(function, name):
    kept = []

    def wrapper(*arguments, **options):
        if Path(name).exists():
            kept.append(b"x" * 2**24)
        return function(*arguments, **options)

    return wrapper


if __name__ == "__main__":
    from spectune.tuner.cli.entry import main

    # isort: split
    from spectune.runtime.backends.llama.model.vocabulary import LlamaVocabulary
    from spectune.runtime.engine.engine import Engine
    from spectune.tuner.policy.tuner import Tuner

    Engine.step = hanging(Engine.step, "stuck-step")
    Engine.step = slowed(Engine.step, "slow-steps")
    LlamaVocabulary.tokenize = hanging(LlamaVocabulary.tokenize, "stuck-tokenizer")
    Path.replace = hanging(Path.replace, "stuck-write")
    Tuner.choose = failing_once(Tuner.choose, "broken-tuner")
    Engine.step = failing(Engine.step, "no-memory", MemoryError)
    subprocess.Popen.__init__ = failing(subprocess.Popen.__init__, "no-processes", BlockingIOError)
    Engine.add = leaking(Engine.add, "leaking")
    main()
