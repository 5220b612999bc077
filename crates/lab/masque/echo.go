// Datagrams to an echo server and back, on many tunnels of one connection. Every reply is checked.
//
// quic-go queues 32 received datagrams for a stream and 128 for a connection, and drops the rest, so a
// wider window partly measures those queues.

package main

import (
	"errors"
	"flag"
	"fmt"
	"math"
	"slices"
	"time"
)

const (
	warmUp = 300 * time.Millisecond
	// A benchmark must refill its window soon. A counted run waits longer, so that a busy machine
	// seldom makes it send more datagrams than it was asked to.
	timedStall   = 30 * time.Millisecond
	countedStall = 200 * time.Millisecond
)

func runEcho(flags *flag.FlagSet) error {
	target := flags.String("target", "", "the UDP echo server's `host:port`")
	tunnels := flags.Int("tunnels", 1, "tunnels on the connection")
	size := flags.Int("size", 1200, "`bytes` in a payload")
	window := flags.Int("window", 1, "datagrams under way on each tunnel")
	count := flags.Int64("count", 0, "echoes that each tunnel needs")
	duration := flags.Duration("for", 0, "how long to measure")
	capsules := flags.Bool("capsules", false, "send split capsules among others that must be ignored")
	noDatagrams := flags.Bool("no-datagrams", false, "leave SETTINGS_H3_DATAGRAM off")
	c, err := parseClient(flags, "target")
	if err != nil {
		return err
	}
	if (*count > 0) == (*duration > 0) {
		return errors.New("echo needs either -count or -for")
	}
	if min(*tunnels, *window) < 1 || *size < 0 || max(*tunnels, *window, *size) > math.MaxUint16 {
		return errors.New("-tunnels and -window go from 1 to 65535, and -size from 0")
	}
	s, err := c.dial(!*noDatagrams)
	if err != nil {
		return err
	}
	defer s.close()
	if !s.datagrams && !*noDatagrams && !*capsules {
		return errors.New("the proxy did not set SETTINGS_H3_DATAGRAM")
	}

	quota, stall := *count, countedStall
	if *duration > 0 {
		quota, stall = math.MaxInt64, timedStall
	}
	run := echoRun{stall: stall, failed: make(chan error, 1)}
	for number := range *tunnels {
		tunnel, err := s.connectUDP(*target)
		if err != nil {
			return err
		}
		run.flows = append(run.flows, newFlow(tunnel, number, *size, *window, quota))
	}
	for _, f := range run.flows {
		send, onDatagram := f.tunnel.send, f.receive
		if *capsules {
			send = f.sendAmongDecoys
		}
		if *noDatagrams {
			onDatagram = func([]byte) error { return errors.New("a reply came as a QUIC datagram, not a capsule") }
		}
		go func() { run.fail(f, f.tunnel.readCapsules(f.receive)) }()
		go func() { run.fail(f, f.tunnel.readDatagrams(onDatagram)) }()
		go func() { run.fail(f, f.sendAll(send)) }()
	}
	if *duration > 0 {
		return run.measure(*duration)
	}
	return run.complete(*count)
}

type echoRun struct {
	flows  []*flow
	stall  time.Duration
	failed chan error
}

func (r *echoRun) fail(f *flow, err error) {
	select {
	case r.failed <- fmt.Errorf("tunnel %d: %w", f.number, err):
	default:
	}
}

func (r *echoRun) complete(count int64) error {
	lacking := func(f *flow) bool { return f.echoes.Load() < count }
	for best, progress := int64(0), time.Now(); slices.ContainsFunc(r.flows, lacking); {
		if err := r.tend(5 * time.Millisecond); err != nil {
			return err
		}
		if total := r.total(); total > best {
			best, progress = total, time.Now()
		} else if i := slices.IndexFunc(r.flows, lacking); i >= 0 && time.Since(progress) > patience {
			return fmt.Errorf("tunnel %d: stalled at %d of %d echoes", i, r.flows[i].echoes.Load(), count)
		}
	}
	fmt.Println("ok")
	return nil
}

func (r *echoRun) measure(duration time.Duration) error {
	if err := r.tend(warmUp); err != nil {
		return err
	}
	before, start := r.total(), time.Now()
	if err := r.tend(duration); err != nil {
		return err
	}
	echoes := r.total() - before
	if echoes == 0 {
		return errors.New("no echo came back")
	}
	fmt.Printf("%.0f\n", float64(echoes)/time.Since(start).Seconds())
	return nil
}

// tend replaces lost datagrams for a while, or until a tunnel fails.
func (r *echoRun) tend(duration time.Duration) error {
	for end := time.Now().Add(duration); time.Now().Before(end); {
		select {
		case err := <-r.failed:
			return err
		case now := <-time.After(min(r.stall/3, time.Until(end))):
			for _, f := range r.flows {
				f.resend(now.Add(-r.stall))
			}
		}
	}
	return nil
}

func (r *echoRun) total() (echoes int64) {
	for _, f := range r.flows {
		echoes += f.echoes.Load()
	}
	return echoes
}
