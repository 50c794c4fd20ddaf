"""Formats a log of reporting queries."""

import random

import sqlparse

rng = random.Random(0)
columns = ["id", "name", "region", "total", "created_at", "status", "owner_id", "discount"]
for number in range(120):
    selected = ", ".join(f"o.{column} as c{at}" for at, column in enumerate(rng.sample(columns, 5)))
    wanted = ", ".join(str(rng.randrange(1000)) for _ in range(rng.randrange(3, 20)))
    query = (
        f"select {selected}, case when o.total > {number} then 'large' else 'small' end as size from orders o "
        f"left join customers c on c.id = o.owner_id where o.id in ({wanted}) and c.region = 'north' "
        "and o.total > (select avg(total) from orders where status <> 'void') group by 1, 2 order by 3 desc;"
    )
    print(sqlparse.format(query, reindent=True, keyword_case="upper"))
