// Many handshakes at once, to see when a server starts to validate addresses (RFC 9000 §8.1.2).

package main

import (
	"context"
	"flag"
	"fmt"
	"sync"
	"sync/atomic"

	"github.com/quic-go/quic-go"
	"github.com/quic-go/quic-go/qlog"
	"github.com/quic-go/quic-go/qlogwriter"
)

const maxCrowd = 200

func runCrowd(flags *flag.FlagSet) error {
	count := flags.Int("count", maxCrowd, "handshakes to start")
	c, err := parseClient(flags)
	if err != nil {
		return err
	}
	if *count < 1 || *count > maxCrowd {
		return fmt.Errorf("-count goes from 1 to %d", maxCrowd)
	}
	members := make([]member, *count)
	start := make(chan struct{})
	var group sync.WaitGroup
	for i := range members {
		m := &members[i]
		config := quicConfig(outerPacket)
		config.Tracer = func(context.Context, bool, quic.ConnectionID) qlogwriter.Trace { return m }
		group.Go(func() {
			<-start
			m.conn, m.err = c.dialQUIC(c.proxy, config)
		})
	}
	close(start)
	group.Wait()

	completed, retried := 0, 0
	for i := range members {
		if m := &members[i]; m.err == nil {
			completed++
			if m.retried.Load() {
				retried++
			}
			m.conn.CloseWithError(noError, "")
		}
	}
	fmt.Println(completed, retried)
	if completed == 0 {
		return members[0].err
	}
	return nil
}

// A member is its own qlog trace, the only place where quic-go reports a Retry.
type member struct {
	conn    *quic.Conn
	err     error
	retried atomic.Bool
}

func (m *member) AddProducer() qlogwriter.Recorder { return m }
func (m *member) Close() error                     { return nil }

func (m *member) RecordEvent(event qlogwriter.Event) {
	if packet, ok := event.(qlog.PacketReceived); ok && packet.Header.PacketType == qlog.PacketTypeRetry {
		m.retried.Store(true)
	}
}
