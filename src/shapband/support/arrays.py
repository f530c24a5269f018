"""Array types, and coalitions packed 64 players to a word."""

import math

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Singles = NDArray[np.float32]
Ints = NDArray[np.intp]
Masks = NDArray[np.bool_]
Bits = NDArray[np.uint64]
Steps = NDArray[np.uint16]

SPLITMIX_STEP = np.uint64(0x9E3779B97F4A7C15)
"""The increment of the SplitMix64 generator (Steele, Lea and Flood 2014)."""
_CACHE_LINE = 64
"""In bytes."""


def aligned_empty(shape: tuple[int, ...], dtype: type = np.float64) -> np.ndarray:
    """An array that starts on a cache line. NumPy's own need not, and then each widest vector straddles two lines."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.empty(size + _CACHE_LINE, np.uint8)
    start = -memory.ctypes.data % _CACHE_LINE
    return memory[start : start + size].view(dtype).reshape(shape)


def aligned_zeros(shape: tuple[int, ...], dtype: type = np.float64) -> np.ndarray:
    array = aligned_empty(shape, dtype)
    array.fill(0)
    return array


def n_words(n_players: int) -> int:
    return (n_players + 63) // 64


def pack(masks: Masks) -> Bits:
    """Player j of each mask becomes bit j % 64 of word j // 64."""
    n_players = masks.shape[-1]
    packed = np.zeros((*masks.shape[:-1], 8 * n_words(n_players)), np.uint8)
    packed[..., : (n_players + 7) // 8] = np.packbits(masks, axis=-1, bitorder="little")
    return packed.view(np.uint64)


def unpack(bits: Bits, n_players: int) -> Masks:
    octets = np.ascontiguousarray(bits).view(np.uint8)
    return np.unpackbits(octets, axis=-1, count=n_players, bitorder="little").view(np.bool_)


def count_bits(bits: Bits) -> Ints:
    """The players in each coalition."""
    return np.bitwise_count(bits).sum(axis=-1, dtype=np.intp)


def scramble(numbers: Bits) -> Bits:
    """SplitMix64's finalizer: a one-to-one map under which near numbers land far apart."""
    numbers = (numbers ^ (numbers >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    numbers = (numbers ^ (numbers >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return numbers ^ (numbers >> np.uint64(31))
