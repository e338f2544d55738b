"""An n-gram model of characters, with interpolated Kneser-Ney smoothing. It scores and samples.

The model is an automaton. A state is a context that the training text has, of up to `order - 1`
characters, and an edge is a character that followed it there. Each document begins after padding,
and ends with the symbol `END`.

An n-gram that was counted c times gives up `discount` * c^0.35 of that count. Shorter contexts give
up less, on a line towards 60% of this.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

Integers = NDArray[np.int64]
Bits = NDArray[np.uint64]

SIX_GRAM = (0.85,) * 6  # the discounts of the plain model that a network is compared with
END, _PAD, _UNSEEN = 0, 1, 2  # The characters' own symbols follow these, the commonest first.
_FIRST_CHARACTER = 3
_COMMON = 63  # An edge for a symbol below this is found by a bit mask, and any other by a search.


class NgramModel:
    """An edge that was counted c times gives `discounts[k] * c**growth` to the shorter context.

    Here k is the length of its own context, so the number of discounts is the model's order.
    """

    def __init__(
        self, texts: Sequence[str], discounts: Sequence[float] = SIX_GRAM, growth: float = 0.0
    ) -> None:
        self._order, self._discounts, self._growth = len(discounts), discounts, growth
        self._alphabet, frequencies = np.unique(_code_points("".join(texts)), return_counts=True)
        self._width = _FIRST_CHARACTER + len(self._alphabet)
        by_frequency = np.argsort(-frequencies, kind="stable")
        self._characters = self._alphabet[by_frequency]
        self._alphabet_symbols = _FIRST_CHARACTER + np.argsort(by_frequency)
        self.commonest = chr(self._characters[0])
        self._count(self._symbols(texts))

    def __contains__(self, character: str) -> bool:
        return ord(character) in self._alphabet

    def _count(self, symbols: Integers) -> None:
        """Build the automaton, one length of context after another."""
        predicted = np.flatnonzero(symbols != _PAD)
        # states[k][i] is the state of the k symbols before place i. State 0 is the empty context.
        states, shorter = [np.zeros(len(symbols), np.int64)], [np.zeros(1, np.int64)]
        for _ in range(self._order - 1):
            keys = np.roll(states[-1] * self._width + symbols, 1)
            _, firsts, ranks = np.unique(keys, return_index=True, return_inverse=True)
            shorter.append(states[-1][firsts])
            states.append(ranks + sum(map(len, shorter[:-1])))
        self._shorter = np.concatenate(shorter)
        self.start = int(states[-1][predicted[0]])

        # The longest contexts count every occurrence of an edge. A shorter one counts the distinct
        # longer contexts in which its edge occurs: that is Kneser and Ney's idea.
        levels, places = [], predicted
        for length in reversed(range(self._order)):
            keys = states[length][places] * self._width + symbols[places]
            keys, firsts, counts = np.unique(keys, return_index=True, return_counts=True)
            places = places[firsts]
            after = states[min(length + 1, self._order - 1)][(places + 1) % len(symbols)]
            levels.append((keys, counts, np.where(symbols[places] == END, self.start, after)))
        self._keys, self._counts, self._after = map(np.concatenate, zip(*levels[::-1], strict=True))

        owners = self._keys // self._width
        kinds = np.bincount(owners, minlength=len(self._shorter))
        self._totals = np.bincount(owners, self._counts, len(self._shorter)).astype(np.int64)
        # Each state has an urn with a ball for every count of each of its edges.
        self._urn_starts = np.cumsum(self._totals) - self._totals
        self._balls = np.repeat(np.arange(len(self._keys), dtype=np.int32), self._counts)
        # An edge's n-th ball bears what the n-th count adds to its discount. The empty context has
        # no shorter one to give it to.
        added = np.diff(np.arange(1, self._counts.max() + 1) ** self._growth, prepend=0)
        nth = np.arange(len(self._balls)) - (np.cumsum(self._counts) - self._counts)[self._balls]
        discounts = np.repeat([0, *self._discounts[1:]], [len(keys) for keys, *_ in levels[::-1]])
        self._backing_off = (discounts[self._balls] * added[nth]).astype(np.float32)
        self._edge_symbols = self._keys % self._width
        self._first_edges = np.cumsum(kinds) - kinds
        self._masks = np.zeros(len(self._shorter), np.int64)
        is_common = self._edge_symbols < _COMMON
        np.add.at(self._masks, owners[is_common], 1 << self._edge_symbols[is_common])

    def bits_per_byte(self, texts: Sequence[str]) -> float:
        """Score each text and its end, as `tokenloom eval` scores a model.

        Below the empty context lies a model that finds every byte equally likely.
        """
        symbols = self._symbols(texts)
        sizes = np.ones(len(symbols))
        codes = _code_points("".join(texts))
        sizes[symbols > _PAD] = 1 + np.searchsorted([0x80, 0x800, 0x10000], codes, "right")
        chances = 256.0**-sizes
        # The contexts are followed forwards from the empty one, so -1 marks those never seen.
        states = np.zeros(len(symbols), np.int64)
        padding = self._padding_states()
        grown = self._counts**self._growth
        all_grown = np.bincount(self._keys // self._width, grown, len(self._shorter))
        for length, discount in enumerate(self._discounts):
            edges = np.where(states < 0, -1, self._edges(states, symbols))
            counts = np.where(edges < 0, 0, self._counts[edges] - discount * grown[edges])
            spared = discount * all_grown[states] * chances
            is_seen = (states >= 0) & (self._totals[states] > 0)
            chances = np.where(
                is_seen, (counts + spared) / np.maximum(self._totals[states], 1), chances
            )
            after = np.where(edges < 0, -1, self._after[edges])
            longer = padding[min(length + 1, self._order - 1)]
            states = np.roll(np.where(symbols == _PAD, longer, after), 1)
        return float(-np.log2(chances[symbols != _PAD]).sum() / sizes[symbols > _PAD].sum())

    def state_after(self, character: str) -> int:
        """Return the state of a context that is just this character, which must be known."""
        symbol = self._alphabet_symbols[self._alphabet == ord(character)]
        return int(self._after[self._edges(np.zeros(1, np.int64), symbol)[0]])

    def sample(self, states: Integers, lengths: Integers, seeds: Bits, end: str) -> list[str]:
        """Go on from each state for a number of characters. `end` stands for a document's end.

        All the texts advance together, so thousands take little longer than a few. Each depends on
        its own seed alone.
        """
        order = np.argsort(-lengths, kind="stable")  # so those still running are always the first
        states, seeds = states[order], seeds[order]
        symbols = np.zeros((lengths.max(), len(lengths)), np.int32)
        running = np.searchsorted(-lengths[order], -np.arange(len(symbols)))
        for row, count in zip(symbols, running.tolist(), strict=True):
            seeds = scrambled(seeds[:count])
            row[:count], states = self._step(states[:count], seeds)
        codes = np.concatenate([np.full(_FIRST_CHARACTER, ord(end)), self._characters]).astype(
            "<u4"
        )
        text = codes[symbols.T[np.argsort(order)]].tobytes().decode("utf-32-le")
        starts = range(0, len(text), len(symbols))
        return [text[at : at + n] for at, n in zip(starts, lengths.tolist(), strict=True)]

    def _step(self, states: Integers, bits: Bits) -> tuple[Integers, Integers]:
        """Draw a symbol in each state. Returns the symbols, and the states that they lead to."""
        edges, again = self._draw(states, bits)
        backed = lanes = again
        shorter = states
        while len(lanes):
            shorter = self._shorter.take(shorter.take(again))
            bits = bits.take(again) * np.uint64(0xD1342543DE82EF95)  # as good as a new draw
            edges[lanes], again = self._draw(shorter, bits)
            lanes = lanes.take(again)
        symbols = self._edge_symbols.take(edges)
        # A symbol that a short context gave may be known to a longer one, which leads further.
        lanes, longer = backed, states.take(backed)
        while len(lanes):
            edges[lanes] = found = self._edges(longer, symbols.take(lanes))
            again = (found < 0).nonzero()[0]
            lanes, longer = lanes.take(again), self._shorter.take(longer.take(again))
        return symbols, self._after.take(edges)

    def _draw(self, states: Integers, bits: Bits) -> tuple[Integers, Integers]:
        """Draw an edge from each state's urn. Also returns where to ask a shorter context instead.

        The chances that an edge's balls say so add up to just what the discount takes from it.
        """
        points = (bits >> np.uint64(12)).view(np.int64) * 2.0**-52 * self._totals.take(states)
        whole = points.astype(np.int64)
        balls = self._urn_starts.take(states) + whole
        backs_off = points - whole < self._backing_off.take(balls)
        return self._balls.take(balls).astype(np.int64), backs_off.nonzero()[0]

    def _edges(self, states: Integers, symbols: Integers) -> Integers:
        """Return each state's edge for its symbol, or -1 if it has none."""
        masks, bits = self._masks.take(states), 1 << np.minimum(symbols, _COMMON - 1)
        places = self._first_edges.take(states) + np.bitwise_count(masks & (bits - 1))
        places |= ((masks & bits) - 1) >> 63  # all ones where the bit is not set
        if len(rare := (symbols >= _COMMON).nonzero()[0]):
            keys = states[rare] * self._width + symbols[rare]
            found = np.minimum(np.searchsorted(self._keys, keys), len(self._keys) - 1)
            places[rare] = np.where(self._keys[found] == keys, found, -1)
        return places

    def _padding_states(self) -> list[int]:
        """Return the states of the contexts that are padding alone, by their length."""
        states = [self.start]
        for _ in range(self._order - 1):
            states.insert(0, int(self._shorter[states[0]]))
        return states

    def _symbols(self, texts: Sequence[str]) -> Integers:
        """Join the texts' symbols, with padding before each text and `END` after it."""
        codes = _code_points("".join(texts))
        ranks = np.minimum(np.searchsorted(self._alphabet, codes), len(self._alphabet) - 1)
        lengths = np.fromiter(map(len, texts), np.int64, len(texts))
        symbols = np.full(len(codes) + self._order * len(texts), _PAD)
        gaps = np.repeat(np.arange(1, len(texts) + 1) * self._order - 1, lengths)
        known = self._alphabet[ranks] == codes
        symbols[np.arange(len(codes)) + gaps] = np.where(
            known, self._alphabet_symbols[ranks], _UNSEEN
        )
        symbols[np.cumsum(lengths + self._order) - 1] = END
        return symbols


def scrambled(bits: Bits) -> Bits:
    """Take a step of the generator SplitMix64 from each of these values."""
    bits = bits + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = (bits ^ bits >> np.uint64(shift)) * np.uint64(factor)
    return bits ^ bits >> np.uint64(31)


def _code_points(text: str) -> NDArray[np.uint32]:
    return np.frombuffer(text.encode("utf-32-le"), "<u4")
