"""The progress bar of each phase of training."""

from typing import NoReturn

from tqdm import tqdm


def progress_bar(phase: str) -> "tqdm[NoReturn]":
    bar_format = "{l_bar}{bar}| {elapsed}<{remaining}{postfix}"
    return tqdm(desc=phase, total=1.0, bar_format=bar_format, mininterval=1, smoothing=0)


def advance(bar: "tqdm[NoReturn]", progress: float, postfix: str) -> None:
    bar.set_postfix_str(postfix, refresh=False)
    bar.update(min(progress, 1) - bar.n)
