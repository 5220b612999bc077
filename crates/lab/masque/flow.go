// One tunnel of `echo`: its window, its stamps, and the check of each reply.

package main

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

const (
	// A payload starts with as much as fits of: tunnel (2 bytes), slot (2), turn (4), little-endian.
	tunnelStamp = 2
	fullStamp   = 8

	// Even context IDs are the client's to allocate (RFC 9298 §4).
	unknownContext = 2
	// RFC 9297 §5.4 reserves 0x29 * N + 0x17 to be ignored.
	unknownCapsule = 0x29*7 + 0x17
)

// A flow keeps one tunnel's window full. Each slot of the window is due, under way or retired, so
// `due` never overflows.
type flow struct {
	tunnel  *udpTunnel
	number  int
	payload []byte // with no slot or turn stamped
	due     chan int
	echoes  atomic.Int64

	mutex  sync.Mutex
	slots  []slot
	unsent int64
}

type slot struct {
	sent time.Time // zero unless under way
	turn uint32    // tells a late reply from the reply to its replacement
}

func newFlow(tunnel *udpTunnel, number, size, window int, quota int64) *flow {
	f := &flow{tunnel: tunnel, number: number, payload: make([]byte, size), unsent: quota}
	f.due, f.slots = make(chan int, window), make([]slot, window)
	var seed [32]byte
	binary.LittleEndian.PutUint16(seed[:], uint16(number))
	rand.NewChaCha8(seed).Read(f.payload)
	copy(f.payload, seed[:tunnelStamp])
	for i := range window {
		f.refill(i)
	}
	return f
}

func (f *flow) refill(i int) {
	f.slots[i].sent = time.Time{}
	if f.unsent > 0 {
		f.unsent--
		f.due <- i
	}
}

func (f *flow) resend(sentBefore time.Time) {
	f.mutex.Lock()
	defer f.mutex.Unlock()
	for i, s := range f.slots {
		if !s.sent.IsZero() && s.sent.Before(sentBefore) {
			f.slots[i].sent = time.Time{}
			f.due <- i
		}
	}
}

func (f *flow) sendAll(send func([]byte) error) error {
	datagram := append([]byte{0}, f.payload...)
	payload := datagram[1:]
	for {
		i := <-f.due
		f.mutex.Lock()
		turn := f.slots[i].turn + 1
		f.slots[i] = slot{time.Now(), turn}
		f.mutex.Unlock()
		if len(payload) >= fullStamp {
			binary.LittleEndian.PutUint16(payload[2:], uint16(i))
			binary.LittleEndian.PutUint32(payload[4:], turn)
		}
		if err := send(datagram); err != nil {
			return err
		}
	}
}

// sendAmongDecoys relies on the echo: a decoy that reaches the target comes back as a changed reply.
func (f *flow) sendAmongDecoys(datagram []byte) error {
	decoy := append([]byte{unknownContext}, "unknown context"...)
	if f.tunnel.datagrams {
		if err := f.tunnel.send(decoy); err != nil {
			return err
		}
	}
	capsule := frame(capsuleDatagram, datagram)
	all := slices.Concat(frame(unknownCapsule, []byte("\x00unknown capsule")), frame(capsuleDatagram, decoy), capsule)
	// Each write is one DATA frame. The cut moves, so that it falls inside the capsule's header too.
	cut := len(all) - 1 - rand.IntN(len(capsule)-1)
	if _, err := f.tunnel.stream.Write(all[:cut]); err != nil {
		return err
	}
	_, err := f.tunnel.stream.Write(all[cut:])
	return err
}

func (f *flow) receive(reply []byte) error {
	if len(reply) != len(f.payload) {
		return fmt.Errorf("a reply has %d bytes, not %d", len(reply), len(f.payload))
	}
	stamp := min(tunnelStamp, len(reply))
	if !bytes.Equal(reply[:stamp], f.payload[:stamp]) {
		return fmt.Errorf("a reply bears another tunnel's stamp, %x", reply[:stamp])
	}
	if len(reply) >= fullStamp {
		stamp = fullStamp
	}
	if !bytes.Equal(reply[stamp:], f.payload[stamp:]) {
		return errors.New("a reply was changed")
	}

	f.mutex.Lock()
	defer f.mutex.Unlock()
	if stamp == fullStamp {
		i, turn := int(binary.LittleEndian.Uint16(reply[2:])), binary.LittleEndian.Uint32(reply[4:])
		if i >= len(f.slots) || turn > f.slots[i].turn {
			return errors.New("a reply's stamp was changed")
		}
		if turn == f.slots[i].turn && !f.slots[i].sent.IsZero() {
			f.refill(i)
		}
	} else if i := f.oldest(); i >= 0 {
		f.refill(i)
	}
	f.echoes.Add(1)
	return nil
}

// oldest is the slot to free for a reply too short to name its own. With such replies a loss shows
// only once the whole window has stalled.
func (f *flow) oldest() int {
	oldest := -1
	for i, s := range f.slots {
		if !s.sent.IsZero() && (oldest < 0 || s.sent.Before(f.slots[oldest].sent)) {
			oldest = i
		}
	}
	return oldest
}
