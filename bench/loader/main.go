// A hand-written loader, as a baseline for the benchmark. It reads one topic, looks up the
// location of each address, and COPYs batches in the transaction that stores the offsets.
// It has no dead letters or SQL transformations, and supports one timestamp format.
//
// usage: loader BROKERS TOPIC POSTGRES_URL MMDB
// With KAFKA_USER and KAFKA_PASSWORD set, it authenticates with SASL_SSL.
package main

import (
	"bytes"
	"context"
	"encoding/binary"
	"fmt"
	"log"
	"net/netip"
	"os"
	"runtime/debug"
	"strings"
	"time"
	"unicode/utf16"

	"github.com/jackc/pgx/v5"
	"github.com/oschwald/maxminddb-golang/v2"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/sasl/plain"
	"github.com/valyala/fastjson"
)

type batch struct {
	rows    []byte
	offsets map[int32]int64
}

func exitOnError[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

func quoteJSON(text string) string {
	var builder strings.Builder
	for _, codeUnit := range utf16.Encode([]rune(text)) {
		switch {
		case codeUnit > 126 || codeUnit < 32:
			fmt.Fprintf(&builder, `\u%04x`, codeUnit)
		case codeUnit == '"' || codeUnit == '\\':
			builder.WriteString(`\` + string(rune(codeUnit)))
		default:
			builder.WriteByte(byte(codeUnit))
		}
	}
	return `"` + builder.String() + `"`
}

func newLocationLookup(path string) func([]byte) []byte {
	file, locationByAddress, locationByRecord := exitOnError(maxminddb.Open(path)), map[string][]byte{}, map[uintptr][]byte{}
	return func(ip []byte) []byte {
		if cached, ok := locationByAddress[string(ip)]; ok {
			return cached
		}
		location := []byte("{}")
		if address, err := netip.ParseAddr(string(ip)); err == nil {
			if lookupResult := file.Lookup(address); lookupResult.Found() {
				if location = locationByRecord[lookupResult.Offset()]; location == nil {
					var record struct {
						Country string `maxminddb:"country_code"`
						State   string `maxminddb:"state1"`
						City    string `maxminddb:"city"`
					}
					exitOnError(0, lookupResult.Decode(&record))
					location = fmt.Appendf(nil, `{"country": %s, "state": %s, "city": %s}`, quoteJSON(record.Country), quoteJSON(record.State), quoteJSON(record.City))
					locationByRecord[lookupResult.Offset()] = location
				}
			}
		}
		locationByAddress[string(ip)] = location
		return location
	}
}

func appendField(rows, value []byte) []byte {
	return append(binary.BigEndian.AppendUint32(rows, uint32(len(value))), value...)
}

func consumeBatches(client *kgo.Client, lookupLocation func([]byte) []byte, freeBatches, readyBatches chan *batch) {
	var parser fastjson.Parser
	epoch := time.Date(2000, 1, 1, 0, 0, 0, 0, time.UTC).UnixMicro()
	for currentBatch := range freeBatches {
		currentBatch.rows = append(currentBatch.rows[:0], "PGCOPY\n\xff\r\n\x00\x00\x00\x00\x00\x00\x00\x00\x00"...)
		client.PollRecords(context.Background(), 20000).EachRecord(func(record *kgo.Record) {
			currentBatch.offsets[record.Partition] = record.Offset + 1
			event := exitOnError(parser.ParseBytes(record.Value))
			eventTime := exitOnError(time.Parse("2006-01-02T15:04:05.999999", string(event.GetStringBytes("event_time"))))
			ip := event.GetStringBytes("ip")
			currentBatch.rows = append(appendField(append(currentBatch.rows, 0, 6), ip), 0, 0, 0, 8)
			currentBatch.rows = binary.BigEndian.AppendUint64(currentBatch.rows, uint64(eventTime.UnixMilli()*1000-epoch))
			for _, name := range []string{"referrer", "host", "url"} {
				currentBatch.rows = appendField(currentBatch.rows, event.GetStringBytes(name))
			}
			currentBatch.rows = appendField(currentBatch.rows, lookupLocation(ip))
		})
		currentBatch.rows = append(currentBatch.rows, 0xff, 0xff)
		readyBatches <- currentBatch
	}
}

func main() {
	debug.SetGCPercent(400)
	ctx := context.Background()
	options := []kgo.Opt{kgo.SeedBrokers(os.Args[1]), kgo.ConsumeTopics(os.Args[2]),
		kgo.FetchIsolationLevel(kgo.ReadCommitted()), kgo.FetchMaxPartitionBytes(8 << 20), kgo.FetchMaxBytes(8 << 20)}
	if user := os.Getenv("KAFKA_USER"); user != "" {
		options = append(options, kgo.DialTLS(), kgo.SASL(plain.Auth{User: user, Pass: os.Getenv("KAFKA_PASSWORD")}.AsMechanism()))
	}
	client := exitOnError(kgo.NewClient(options...))
	db := exitOnError(pgx.Connect(ctx, os.Args[3]))
	exitOnError(db.Exec(ctx, "CREATE TABLE IF NOT EXISTS loader_offsets (partition int PRIMARY KEY, next bigint)"))
	freeBatches, readyBatches := make(chan *batch, 3), make(chan *batch, 3)
	for range 3 {
		freeBatches <- &batch{offsets: map[int32]int64{}}
	}
	go consumeBatches(client, newLocationLookup(os.Args[4]), freeBatches, readyBatches)
	for currentBatch := range readyBatches {
		tx := exitOnError(db.Begin(ctx))
		exitOnError(db.PgConn().CopyFrom(ctx, bytes.NewReader(currentBatch.rows), "COPY processed_events FROM STDIN (FORMAT binary)"))
		for partition, nextOffset := range currentBatch.offsets {
			exitOnError(tx.Exec(ctx, "INSERT INTO loader_offsets VALUES ($1, $2) ON CONFLICT (partition) DO UPDATE SET next = $2", partition, nextOffset))
		}
		exitOnError(0, tx.Commit(ctx))
		clear(currentBatch.offsets)
		freeBatches <- currentBatch
	}
}
