"""Place 26 circles in the unit square, with no overlap and the largest sum of radii."""

import math
from fractions import Fraction
from itertools import combinations

from evolve import evolve, main_entrypoint

COUNT = 26


@evolve(goal="Place 26 circles in the unit square so that none overlap and the sum of their radii is largest")
def pack():
    """Returns (x, y, radius) for each circle."""
    centres = [(0.5, 0.5)]
    for step in range(8):
        angle = 2 * math.pi * step / 8
        centres.append((0.5 + 0.2 * math.cos(angle), 0.5 + 0.2 * math.sin(angle)))
    for step in range(17):
        angle = 2 * math.pi * step / 17
        centres.append((0.5 + 0.42 * math.cos(angle), 0.5 + 0.42 * math.sin(angle)))
    return inflate(centres)


def inflate(centres):
    """Give each centre half the room to its nearest neighbour, then let each in turn take what is left."""
    centres = [(min(max(x, 0.0), 1.0), min(max(y, 0.0), 1.0)) for x, y in centres]
    gaps = [{j: math.dist(a, b) for j, b in enumerate(centres) if j != i} for i, a in enumerate(centres)]
    walls = [min(x, y, 1 - x, 1 - y) for x, y in centres]
    radii = [min(wall, min(gap.values()) / 2) for wall, gap in zip(walls, gaps, strict=True)]
    for i in range(len(centres)):
        radii[i] = min(walls[i], *(gap - radii[j] for j, gap in gaps[i].items()))
    # The margin covers rounding, for which validate() makes no allowance.
    return [(x, y, max(radius - 1e-12, 0.0)) for (x, y), radius in zip(centres, radii, strict=True)]


def validate(circles):
    """Raise unless the packing is valid. Fractions are exact, so there is no tolerance to exploit."""
    if len(circles) != COUNT:
        raise ValueError(f"{len(circles)} circles instead of {COUNT}")
    exact = [[Fraction(value) for value in circle] for circle in circles]
    for index, (x, y, radius) in enumerate(exact):
        if not 0 <= radius <= min(x, y, 1 - x, 1 - y):
            raise ValueError(f"circle {index} leaves the square or has a negative radius")
    for (i, (x1, y1, r1)), (j, (x2, y2, r2)) in combinations(enumerate(exact), 2):
        if (x1 - x2) ** 2 + (y1 - y2) ** 2 < (r1 + r2) ** 2:
            raise ValueError(f"circles {i} and {j} overlap")


def drawing(circles):
    """A picture among the metrics is shown on the page."""
    shapes = "".join(f'<circle cx="{x:.4f}" cy="{y:.4f}" r="{radius:.4f}"/>' for x, y, radius in circles)
    return f'<svg viewBox="0 0 1 1" fill="#bfe8d9" stroke="#087a54" stroke-width="0.003">{shapes}</svg>'


@main_entrypoint(primary_metric="sum_of_radii", mount_dir=".")
def main():
    circles = [(float(x), float(y), float(radius)) for x, y, radius in pack()]
    validate(circles)
    return {"sum_of_radii": sum(radius for _, _, radius in circles), "solution": circles, "packing": drawing(circles)}


if __name__ == "__main__":
    print({"sum_of_radii": main()["sum_of_radii"]})
