"""Draws secret Gaussian noise for millions of weights, on the device that holds them.

torch's own generators can be predicted from their output, so they cannot hide anything.
"""

import math
import ssl

import numpy as np
import torch
from torch import Tensor

# Fewer draws than this take less time than a GPU needs to start the cipher's kernels.
BULK = 2**18
CHACHA_CONSTANTS = np.frombuffer(b"expand 32-byte k", "<i4")


def _mix(a: Tensor, b: Tensor, c: Tensor, bits: int) -> None:
    """In place on int32, which wraps: add `b` to `a`, then XOR that into `c` and rotate it."""
    c.bitwise_xor_(a.add_(b))
    carried = (c >> (32 - bits)).bitwise_and_(2**bits - 1)  # The shift copies the sign.
    c.bitwise_left_shift_(bits).bitwise_or_(carried)


def chacha20(key: bytes, blocks: int, device: torch.device) -> Tensor:
    """Return the key stream of RFC 8439 with a nonce of zero, as `[blocks, 16]` int32."""
    words = np.concatenate([CHACHA_CONSTANTS, np.frombuffer(key, "<i4"), np.zeros(4, "<i4")])
    start = torch.from_numpy(words).to(device)[:, None].repeat(1, blocks)
    start[12] = torch.arange(blocks, device=device)
    a, b, c, d = start.clone().split(4)
    for turn in (-1, 1) * 10:  # Turning the rows lines up the diagonals, and then the columns.
        for step in ((a, b, d, 16), (c, d, b, 12), (a, b, d, 8), (c, d, b, 7)):
            _mix(*step)
        b, c, d = b.roll(turn, 0), c.roll(2, 0), d.roll(3 * turn, 0)
    return torch.cat([a, b, c, d]).add_(start).T.contiguous()


def box_muller(bits: Tensor) -> Tensor:
    """Turn an even number of uniform int64 into as many standard normal float64."""
    # All 63 bits count near zero, which is where the tails come from.
    first, second = bits.double().view(2, -1)
    radius = first.abs_().add_(0.5).mul_(2.0**-63).log_().mul_(-2).sqrt_()
    angle = second.mul_(math.pi * 2.0**-63)
    return torch.cat([angle.cos().mul_(radius), angle.sin_().mul_(radius)])


def secret_normals(count: int, device: torch.device, secret: np.random.Generator) -> Tensor:
    """Return `count` standard normal float64 from a cryptographic generator."""
    if count < BULK:
        return torch.from_numpy(secret.standard_normal(count)).to(device)
    blocks = math.ceil(count / 8)
    if device.type == "cpu":  # OpenSSL uses the processor's AES instructions.
        bits = torch.frombuffer(bytearray(ssl.RAND_bytes(64 * blocks)), dtype=torch.int64)
    else:
        bits = chacha20(secret.bytes(32), blocks, device).view(torch.int64)
    return box_muller(bits)[:count]
