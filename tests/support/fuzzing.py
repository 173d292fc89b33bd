"""Seeded mutation of valid input. FUZZ_SEED chooses another run, and FUZZ_SCALE makes it so many times longer."""

import copy
import json
import os
import re

SEED, SCALE = int(os.environ.get("FUZZ_SEED", 0)), int(os.environ.get("FUZZ_SCALE", 1))


def nested(key, depth):
    return json.loads(f'{{"{key}":' * depth + "1" + "}" * depth)


ODD = [
    *(None, True, False, [], {}, [None], [[]], [{}], {"": None}, {"id": []}, {"type": {}}),
    *(0, 1, -1, 2, 255, 2**31, 2**63, -(2**63) - 1, 2**64, 10**400, 0.5, -0.0, 1e-320, 1e38, 1e308, -1e308),
    *("", " ", "0", "-1", "nan", "inf", "1e999", "9" * 5000, "٣", "\0", "\r\n", "\ud800", "\uffff", "é", "İ", "𝕏😀"),
    *("AAAA", "A", "data:,", "data:;base64,AAAA", "{", "{{ 1 }}", "%s", "<|im_end|>", "<think>", "[[a]]", "." * 400),
]


def locations(value):
    """Yield each container in `value` with each of its keys."""
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from locations(value[key])


class Mutator:
    """Puts odd values, and parts of the other samples, into a sample."""

    def __init__(self, random, samples, odd=()):
        self._random, self._samples, self._odd = random, samples, [*ODD, *odd]
        self._parts = [(key, container[key]) for sample in samples for container, key in locations(sample)]
        self._keys = [key for key, _ in self._parts if isinstance(key, str)]

    def __call__(self, sample=None):
        random = self._random
        sample = copy.deepcopy(sample or random.choice(self._samples))
        # An event of no known type reaches little code.
        found = [location for location in locations(sample) if location != (sample, "type") or random.random() < 0.1]
        for container, key in random.sample(found, min(len(found), random.choice([0, 0, 1, 1, 1, 1, 2, 3]))):
            name, part = copy.deepcopy(random.choice(self._parts))
            roll, odd = random.random(), copy.deepcopy(random.choice(self._odd))
            if roll < 0.5:
                container[key] = odd
            elif roll < 0.6:
                container[key] = part
            elif roll < 0.65:
                container[key] = nested(key if key in self._keys else "a", random.choice([3, 90, 300, 700]))
            elif isinstance(container, list):
                container.append(part if roll < 0.8 else container[key])
            elif roll < 0.75:
                del container[key]
            else:
                container[str(name if roll < 0.97 else odd)[:100]] = part if roll < 0.9 else odd
        return sample


def contains_url(data):
    """Such input is never sent: the server would fetch it."""
    return bool(re.search("https?:", repr(data), re.IGNORECASE))
