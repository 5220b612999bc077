// Two downloads of different urgency (RFC 9218) competing on one connection.

package main

import (
	"errors"
	"flag"
	"fmt"
	"io"
	"slices"
	"sync/atomic"
	"time"
)

// headStart goes uncounted: it drains what the first tunnel got while the second was being opened.
const headStart = 100 * time.Millisecond

var urgencies = [2]string{"u=1", "u=6"}

func runRace(flags *flag.FlagSet) error {
	target := flags.String("target", "", "`host:port` of a server that sends without end")
	duration := flags.Duration("for", time.Second, "how long to count")
	update := flags.Bool("update", false, "set the urgencies by PRIORITY_UPDATE frames")
	c, err := parseClient(flags, "target")
	if err != nil {
		return err
	}
	// Neither is read until both are open, so flow control stops the first from starving the
	// second's response.
	var tunnels [2]io.Reader
	if *update {
		// http3 keeps its control stream to itself.
		r, err := c.dialRaw(*target)
		if err != nil {
			return err
		}
		defer r.close()
		control := r.uni(streamControl, goodSettings)
		var updates []byte
		for i, urgency := range urgencies {
			stream, err := r.tunnel(r.connectFields())
			if err != nil {
				return err
			}
			stream.SetDeadline(time.Time{})
			tunnels[i] = stream
			id := varints(uint64(stream.StreamID()))
			updates = append(updates, frame(framePriorityUpdate, slices.Concat(id, []byte(urgency)))...)
		}
		if r.write(control, updates); r.err != nil {
			return r.err
		}
	} else {
		s, err := c.dial(true)
		if err != nil {
			return err
		}
		defer s.close()
		for i, urgency := range urgencies {
			if tunnels[i], err = s.connect(*target, urgency); err != nil {
				return err
			}
		}
	}
	return race(tunnels, *duration)
}

func race(tunnels [2]io.Reader, duration time.Duration) error {
	var got [2]atomic.Int64
	failed := make(chan error, len(tunnels))
	for i, tunnel := range tunnels {
		go func() {
			buffer := make([]byte, copyBuffer)
			for {
				n, err := tunnel.Read(buffer)
				got[i].Add(int64(n))
				if err != nil {
					failed <- fmt.Errorf("the tunnel with %s ended: %w", urgencies[i], err)
					return
				}
			}
		}()
	}
	var first, second int64
	for _, period := range []time.Duration{headStart, duration} {
		select {
		case err := <-failed:
			return err
		case <-time.After(period):
			first, second = got[0].Swap(0), got[1].Swap(0)
		}
	}
	if first+second == 0 {
		return errors.New("neither tunnel got any bytes")
	}
	fmt.Println(first, second)
	return nil
}
