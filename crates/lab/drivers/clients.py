"""Prints what a crowd of clients of one driver sees: clients.py psycopg|asyncpg PORT DATABASE.

Each client has a table of its own, so the transcript does not depend on how they interleave.
"""

import asyncio
import io
import sys
from datetime import date
from decimal import Decimal

import asyncpg
import psycopg

DRIVER, PORT, DATABASE = sys.argv[1:]
URL = f"postgresql://app:s3cret@127.0.0.1:{PORT}/{DATABASE}"
VALUES = [2**40, 1.5, "naïve '", b"\0\xff", True, None, date(2020, 2, 29), Decimal("1.10"), [1, 2]]
TYPES = ["int8", "float8", "text", "bytea", "bool", "text", "date", "numeric", "int4[]"]
SLEEP = "SELECT pg_sleep(60)"
ASLEEP = f"SELECT FROM pg_stat_activity WHERE state = 'active' AND query = '{SLEEP}'"
# Both drivers keep 100 statements.
EVICTING = 110


async def outcome(work):
    try:
        return await work
    except psycopg.errors.PipelineAborted as error:
        # It hides the batch's first error if the replies happen to come in two reads.
        return error.__context__.sqlstate, str(error.__context__)
    except (psycopg.Error, asyncpg.PostgresError) as error:
        return error.sqlstate, str(error)


async def with_psycopg(n, table, say):
    db = await psycopg.AsyncConnection.connect(URL, autocommit=True)

    async def rows(sql, values=None, **options):
        return await (await db.execute(sql, values, **options)).fetchall()

    insert, read = f"INSERT INTO {table} VALUES (%s)", f"SELECT * FROM {table} ORDER BY id"
    await db.execute(f"SET lock_timeout = '{100 + n}s'")
    await db.execute(f"CREATE TABLE {table} (id int PRIMARY KEY)")
    for binary in False, True:
        casts = ", ".join(f"%s::{it}" for it in TYPES)
        say("types", await rows(f"SELECT {casts}", VALUES, binary=binary))
    # A statement is prepared once it has run five times.
    for row in range(7):
        await db.execute(insert, [row])
        say("reread", await rows(read), await rows(read))
    await db.execute(f"ALTER TABLE {table} ADD body text")
    say("altered", await outcome(rows(read)))
    async with db.transaction():
        await db.execute(insert, [10])
        async with db.transaction(force_rollback=True):
            say("duplicate", await outcome(db.execute(insert, [10])))
            say("aborted", await outcome(rows(read)))
    say("committed", await rows(read))
    if n % 5 == 0:
        for it in [*range(EVICTING), 0]:
            say("evicting", await rows(f"SELECT %s + {it}", [n], prepare=True))
    async with db.pipeline():
        cursors = [await db.execute(f"{insert} RETURNING id", [row]) for row in range(20, 28)]
        say("pipeline", [await it.fetchone() for it in cursors])
    say("batch", await outcome(db.cursor().executemany(insert, [[30], [0], [31]])))
    async with db.cursor().copy(f"COPY {table} FROM STDIN") as copy:
        await copy.write_row([40, "tab\there"])
    async with db.cursor().copy(f"COPY ({read}) TO STDOUT") as copy:
        say("copy", [row async for row in copy.rows()])
    say("reread", await rows(read))
    async with db.transaction(), db.cursor("pages") as cursor:
        await cursor.execute(read)
        say("cursor", await cursor.fetchmany(3), await cursor.fetchall())
    say("stream", [row async for row in db.cursor().stream(read)])
    say("setting", await rows("SHOW lock_timeout"))
    if n == 0:
        async with await psycopg.AsyncConnection.connect(URL, autocommit=True) as other:
            sleep = asyncio.create_task(outcome(rows(SLEEP)))
            while not (await other.execute(ASLEEP)).rowcount:
                await asyncio.sleep(0.01)
            await db.cancel_safe()
            say("cancelled", await sleep)
            await db.execute("LISTEN news")
            await other.execute("NOTIFY news, 'hello'")
            say("notified", [it.payload async for it in db.notifies(stop_after=1)])
    async with db.cursor("held", withhold=True) as cursor:
        await cursor.execute(read)
        say("held", await cursor.fetchmany(2), await cursor.fetchmany(2))
    await db.close()


async def with_asyncpg(n, table, say):
    db = await asyncpg.connect(URL)
    insert, read = f"INSERT INTO {table} VALUES ($1)", f"SELECT * FROM {table} ORDER BY id"
    await db.execute(f"SET lock_timeout = '{100 + n}s'")
    await db.execute(f"CREATE TABLE {table} (id int PRIMARY KEY)")
    casts = ", ".join(f"${at}::{it}" for at, it in enumerate(TYPES, 1))
    say("types", await db.fetch(f"SELECT {casts}", *VALUES))
    # The driver looks a new type up between Parse and Bind.
    await db.execute(f"CREATE TYPE mood{n} AS ENUM ('glad')")
    say("enum", await db.fetch(f"SELECT $1::mood{n}[]", ["glad"]))
    for row in range(3):
        await db.execute(insert, row)
        say("reread", await db.fetch(read), await db.fetch(read), await db.fetchrow(read))
    statement = await db.prepare(read, name="read")
    await db.execute(f"ALTER TABLE {table} ADD body text")
    say("altered", await outcome(statement.fetch()), await db.fetch(read))
    async with db.transaction():
        await db.execute(insert, 10)
        await (savepoint := db.transaction()).start()
        say("duplicate", await outcome(db.execute(insert, 10)))
        say("aborted", await outcome(db.fetch(read)))
        await savepoint.rollback()
    say("committed", await db.fetch(read))
    if n % 5 == 0:
        for it in [*range(EVICTING), 0]:
            say("evicting", await db.fetchval(f"SELECT $1 + {it}", n))
    say("pipeline", await db.fetchmany(f"{insert} RETURNING id", [[it] for it in range(20, 28)]))
    say("batch", await outcome(db.executemany(insert, [[30], [0], [31]])))
    await db.copy_records_to_table(table, records=[(40, "tab\there")])
    await db.copy_from_query(read, output=(copy := io.BytesIO()))
    say("copy", copy.getvalue(), await db.fetch(read))
    async with db.transaction():
        say("cursor", [row async for row in db.cursor(read, prefetch=3)])
    say("setting", await db.fetchval("SHOW lock_timeout"))
    if n == 0:
        other, news = await asyncpg.connect(URL), asyncio.Queue()
        sleep = asyncio.create_task(db.fetch(SLEEP))
        while not await other.fetch(ASLEEP):
            await asyncio.sleep(0.01)
        sleep.cancel()
        await asyncio.wait([sleep])
        say("cancelled", await db.fetch(ASLEEP))
        await db.add_listener("news", lambda *notice: news.put_nowait(notice[-1]))
        await other.execute("NOTIFY news, 'hello'")
        say("notified", await news.get())
        await other.close()
    await db.reset()
    say("reset", await db.fetchval("SHOW lock_timeout"), await db.fetch(read))
    await db.close()


async def client(n):
    lines = []
    script = {"psycopg": with_psycopg, "asyncpg": with_asyncpg}[DRIVER]
    await script(n, f"notes{n}", lambda step, *seen: lines.append(f"{n} {step} {seen!a}"))
    return "\n".join(lines)


async def main():
    print(*await asyncio.wait_for(asyncio.gather(*map(client, range(20))), 45), sep="\n")


asyncio.run(main())
