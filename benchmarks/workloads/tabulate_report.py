"""Prints a report of orders in three formats."""

import random

from tabulate import tabulate

rng = random.Random(0)
cities = ["Lisbon", "Oslo", "Kraków", "São Paulo", "Nairobi", "Osaka", "Toronto"]
for table_format in ("simple", "github", "grid"):
    for _ in range(4):
        rows = [
            [number, rng.choice(cities), rng.randrange(1, 500), round(rng.uniform(1, 9999), 2), rng.random() < 0.9]
            for number in range(800)
        ]
        print(tabulate(rows, headers=["Order", "City", "Items", "Total", "Paid"], tablefmt=table_format))
