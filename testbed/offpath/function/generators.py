"""Random generators across a fork. Children must not all draw the same numbers."""

import gc
import sys
from collections.abc import Callable

#: NumPy takes 128 bits from the system. A seed that a person has typed is nearly always shorter.
_LONGEST_TYPED_SEED = 1 << 64


def _is_unseeded(bits: object) -> bool:
    entropy = getattr(getattr(bits, "_seed_seq", None), "entropy", None)
    return isinstance(entropy, int) and entropy >= _LONGEST_TYPED_SEED


def obstacle() -> str | None:
    """A generator of the program's own whose seed may or may not be meant to repeat."""
    random, numpy = sys.modules.get("random"), sys.modules.get("numpy.random")
    # Python seeds these two again by itself.
    names = getattr(sys.modules.get("tempfile"), "_name_sequence", None)
    renewed = [getattr(random, "_inst", None), getattr(names, "_rng", None)]
    renewed.append(numpy and numpy.mtrand._rand._bit_generator)
    for it in gc.get_objects() if random or numpy else []:
        kind = type(it)
        is_own = random and issubclass(kind, random.Random) and kind is not random.SystemRandom
        is_own = is_own or (numpy and issubclass(kind, numpy.BitGenerator) and _is_unseeded(it))
        if is_own and not any(it is other for other in renewed):
            return f"it has a random generator, {kind.__name__}, that its children would all repeat"
    return None


def renewal() -> Callable[[], None]:
    """What a child is to call. A seed that the program gave NumPy's own generator stays."""
    numpy = sys.modules.get("numpy.random")
    if numpy and _is_unseeded(numpy.mtrand._rand._bit_generator):
        renew: Callable[[], None] = numpy.seed
        return renew
    return lambda: None
