// Prints what a crowd of pgx clients sees: pgx PORT DATABASE.
// Each client has a table of its own, so the transcript does not depend on how they interleave.
package main

import (
	"context"
	"fmt"
	"os"
	"strings"
	"sync"
	"time"

	"github.com/jackc/pgx/v5"
)

const (
	sleep  = "SELECT pg_sleep(60)"
	asleep = "SELECT FROM pg_stat_activity WHERE state = 'active' AND query = '" + sleep + "'"
	casts  = "SELECT $1::int8, $2::float8, $3::text, $4::bytea, $5::bool, $6::text, $7::date, $8::int4[]"
	// The driver keeps 512 statements.
	evicting = 520
)

func main() {
	ctx, stop := context.WithTimeout(context.Background(), 45*time.Second)
	defer stop()
	url := fmt.Sprintf("postgresql://app:s3cret@127.0.0.1:%s/%s", os.Args[1], os.Args[2])
	transcripts := make([]string, 20)
	var crowd sync.WaitGroup
	for n := range transcripts {
		crowd.Go(func() {
			client(ctx, url, n, func(seen ...any) { transcripts[n] += fmt.Sprint(n, " ", fmt.Sprintln(seen...)) })
		})
	}
	crowd.Wait()
	fmt.Print(strings.Join(transcripts, ""))
}

func client(ctx context.Context, url string, n int, say func(...any)) {
	db := must(pgx.Connect(ctx, url))
	defer db.Close(ctx)
	rows := func(sql string, values ...any) any { return outcome(db.Query(ctx, sql, values...)) }
	table := fmt.Sprint("notes", n)
	insert, read := "INSERT INTO "+table+" VALUES ($1) RETURNING id", "SELECT * FROM "+table+" ORDER BY id"
	must(db.Exec(ctx, fmt.Sprintf("SET lock_timeout = '%ds'", 100+n)))
	must(db.Exec(ctx, "CREATE TABLE "+table+" (id int PRIMARY KEY)"))
	for id, mode := range []pgx.QueryExecMode{
		pgx.QueryExecModeCacheStatement, pgx.QueryExecModeCacheDescribe, pgx.QueryExecModeDescribeExec,
		pgx.QueryExecModeExec, pgx.QueryExecModeSimpleProtocol,
	} {
		day := time.Date(2020, 2, 29, 0, 0, 0, 0, time.UTC)
		say("types", rows(casts, mode, 1<<40, 1.5, "naïve '", []byte{0, 255}, true, nil, day, []int{1, n}))
		say("reread", rows(insert, mode, id), rows(read, mode), rows(read, mode), rows(read))
	}
	must(db.Prepare(ctx, "read", read))
	must(db.Exec(ctx, "ALTER TABLE "+table+" ADD body text"))
	say("altered", rows("read"), rows(read), rows(read))
	say("deallocated", db.Deallocate(ctx, "read"), db.DeallocateAll(ctx), rows(read))
	transaction := must(db.Begin(ctx))
	rows(insert, 10)
	savepoint := must(transaction.Begin(ctx))
	say("duplicate", rows(insert, 10), rows(read), savepoint.Rollback(ctx))
	say("committed", transaction.Commit(ctx), rows(read))
	if n%10 == 0 {
		for it := range evicting + 1 {
			say("evicting", rows(fmt.Sprint("SELECT $1 + ", it%evicting), n))
		}
	}
	for _, ids := range [][]int{{20, 21}, {30, 0, 31}} {
		var batch pgx.Batch
		for _, id := range ids {
			batch.Queue(insert, id)
			batch.Queue(read)
		}
		results := db.SendBatch(ctx, &batch)
		for range batch.Len() {
			say("batch", outcome(results.Query()))
		}
		say("batch", results.Close(), rows(read))
	}
	must(db.CopyFrom(ctx, pgx.Identifier{table}, []string{"id", "body"}, pgx.CopyFromRows([][]any{{40, "tab\there"}})))
	var copied strings.Builder
	must(db.PgConn().CopyTo(ctx, &copied, "COPY ("+read+") TO STDOUT"))
	say("copy", strings.Fields(copied.String()), rows(read))
	must(db.Exec(ctx, "BEGIN; DECLARE pages CURSOR FOR "+read))
	say("cursor", rows("FETCH 3 pages"), rows("FETCH 3 pages"), rows("COMMIT"))
	say("setting", rows("SHOW lock_timeout"))
	if n == 0 {
		other := must(pgx.Connect(ctx, url))
		defer other.Close(ctx)
		failed := make(chan any)
		go func() { failed <- rows(sleep) }()
		for must(other.Exec(ctx, asleep)).RowsAffected() == 0 {
			time.Sleep(10 * time.Millisecond)
		}
		say("cancelled", db.PgConn().CancelRequest(ctx), <-failed)
		must(db.Exec(ctx, "LISTEN news"))
		must(other.Exec(ctx, "NOTIFY news, 'hello'"))
		say("notified", must(db.WaitForNotification(ctx)).Payload)
	}
}

// A query's error also comes out of its rows.
func outcome(rows pgx.Rows, _ error) any {
	all, err := pgx.CollectRows(rows, pgx.CollectableRow.Values)
	if err != nil {
		return err
	}
	return all
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}
