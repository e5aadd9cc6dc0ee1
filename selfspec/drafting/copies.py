"""Whether drafts run on a rounded copy of the weights, and at how many bits."""

import logging

from selfspec.blocks.rounded_copy import RoundedCopy
from selfspec.errors import SelfspecError
from selfspec.host.system import OWN_KERNELS
from selfspec.loading.target import Target
from selfspec.options import Options

USUAL_BITS = 4
LEAST_BYTES = 64 << 20  # A smaller model's pass is not limited by reading its weights.
# Of the model's bytes, the most that a copy may read: to be made unasked, and to be worth a try.
PAYING_SHARE, PROMISING_SHARE = 0.6, 0.75
PAYING_SHARE_WITH_HEAD = 0.5  # Under an 8-bit target, a head alone does as well.
MEMORY_SHARE = 0.5  # Of the free memory, the most that a copy takes unasked. Texts need the rest.
log = logging.getLogger(__name__)


class Copies:
    """A model that is `borrowed` from a program's own memory is copied only on request."""

    def __init__(self, target: Target, has_head: bool) -> None:
        self._model = model = target.model
        share, large = RoundedCopy(model, USUAL_BITS).share, model.bytes(model.route) >= LEAST_BYTES
        pays = share <= (PAYING_SHARE_WITH_HEAD if has_head else PAYING_SHARE)
        self._suits = not target.borrowed and large and pays
        self._made = target.copies
        self._declined = share > PROMISING_SHARE
        self._possible = all(x.block.backend.own_kernels for x in model.route)

    @property
    def affordable(self) -> bool:
        """Whether a command that tries every draft should try this one."""
        return self._possible and not self._declined

    def choose(self, options: Options) -> RoundedCopy | None:
        bits = options.draft_bits
        if options.draft == "low-bit" and bits in (None, "auto"):
            bits = USUAL_BITS
        if isinstance(bits, int):
            return self._demanded(bits)
        unasked = bits is None and options.adaptive and self._suits
        return self._offered() if bits == "auto" or unasked else None

    def _demanded(self, bits: int) -> RoundedCopy:
        if not self._possible:
            raise SelfspecError(f"drafting with rounded weights needs {OWN_KERNELS}")
        if bits not in self._made:
            copy = RoundedCopy(self._model, bits)
            if copy.whole_bytes > self._model.backend.free_bytes():
                raise SelfspecError(f"there is no room in memory for {_named(copy)}")
            log.info("Drafting with %s, or as much of it as the draft runs.", _named(copy))
            self._made.setdefault(bits, copy)  # Another thread may have come first.
        return self._made[bits]

    def _offered(self) -> RoundedCopy | None:
        model = self._model
        if USUAL_BITS not in self._made and self.affordable:
            copy = RoundedCopy(model, USUAL_BITS)
            self._declined = copy.whole_bytes > MEMORY_SHARE * model.backend.free_bytes()
            if self._declined:
                log.info("Memory is short, so drafts go without %s.", _named(copy))
            else:
                log.info("Drafting with %s; --draft-bits none goes without.", _named(copy))
                self._made.setdefault(USUAL_BITS, copy)
        return self._made.get(USUAL_BITS)


def _named(copy: RoundedCopy) -> str:
    size = f"{copy.whole_bytes / 1e6:,.0f}" if copy.whole_bytes >= 1e6 else "under 1"
    return f"a copy of the weights at {copy.bits} bits ({size} MB)"
