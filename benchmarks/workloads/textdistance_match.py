"""Matches mistyped product names against a catalogue."""

import random

import textdistance

rng = random.Random(0)
words = ["steel", "cotton", "garden", "kitchen", "travel", "folding", "wireless", "compact"]
words += ["chair", "kettle", "lantern", "blanket", "speaker"]
catalogue = sorted({" ".join(rng.sample(words, 3)) for _ in range(120)})
measures = [textdistance.Levenshtein(external=False), textdistance.JaroWinkler(external=False)]
for name in rng.sample(catalogue, 25):
    at = rng.randrange(len(name))
    typed = name[:at] + rng.choice("aeiou") + name[at + 1 :]
    for measure in measures:
        print(typed, "->", max(catalogue, key=lambda known: measure.normalized_similarity(typed, known)))
