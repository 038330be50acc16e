"""A head is the mean of several narrow networks that are trained apart.

There is so little text that each learns much of it by heart, and each in its own way. Their mean
predicts fresh text better than one wide network does. It is stored and run as one network, whose
matrices have a block for each member.
"""

from dataclasses import replace

import numpy as np

from spectune.runtime.drafters.learned.network import Floats, Network


def merged(members: list[Network]) -> Network:
    """Scaling all the members' activations together, and one gate for all, lose next to nothing."""
    inner = members[0].inner
    by_name = {
        name: [member.parameters[name] for member in members] for name in members[0].parameters
    }
    from_target = np.vstack([entry[:, :-inner] for entry in by_name["entry"]])
    from_previous = _block_diagonal([entry[:, -inner:] for entry in by_name["entry"]])
    gates = _block_diagonal([up[:inner] for up in by_name["up"]])
    values = _block_diagonal([up[inner:] for up in by_name["up"]])
    parameters = {
        "entry": np.hstack([from_target, from_previous]),
        "best_kind": np.hstack(by_name["best_kind"]),
        "up": np.vstack([gates, values]),
        "down": _block_diagonal(by_name["down"]),
        "exit": np.hstack(by_name["exit"]) / len(members),
        "exit_bias": np.mean(by_name["exit_bias"], axis=0),
        "carry": np.mean(by_name["carry"], axis=0),
    }
    return replace(members[0], parameters=parameters)


def members_of(network: Network, count: int) -> list[Network]:
    """Takes a merged network apart again, so that its members can go on learning."""
    parameters = network.parameters
    from_target = parameters["entry"][:, : -network.inner]
    from_previous = parameters["entry"][:, -network.inner :]
    gates, values = np.split(parameters["up"], 2)
    inner = network.inner // count
    members = []
    for start in range(0, network.inner, inner):
        block = slice(start, start + inner)
        member = {
            "entry": np.hstack([from_target[block], from_previous[block, block]]),
            "best_kind": parameters["best_kind"][:, block].copy(),
            "up": np.vstack([gates[block, block], values[block, block]]),
            "down": parameters["down"][block, block].copy(),
            "exit": parameters["exit"][:, block] * count,
            "exit_bias": parameters["exit_bias"].copy(),
            "carry": parameters["carry"].copy(),
        }
        members.append(replace(network, parameters=member))
    return members


def _block_diagonal(squares: list[Floats]) -> Floats:
    size = len(squares[0])
    matrix = np.zeros((len(squares) * size, len(squares) * size), np.float32)
    for number, square in enumerate(squares):
        block = slice(number * size, (number + 1) * size)
        matrix[block, block] = square
    return matrix
