// One CONNECT tunnel joined to stdin and stdout. A reset never looks like a clean end.

package main

import (
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"time"

	"github.com/quic-go/quic-go"
	"github.com/quic-go/quic-go/http3"
)

const (
	// silenceLimit ends a tunnel on which neither direction moves.
	silenceLimit = 3 * patience
	// afterFIN is how long stdin may be silent once the far side has finished.
	afterFIN = 250 * time.Millisecond
	// linger lets the last bytes out: closing a connection discards them, and quic-go does not say
	// when they have been acknowledged.
	linger = 100 * time.Millisecond
)

func runConnect(flags *flag.FlagSet) error {
	target := flags.String("target", "", "the target's `host:port`")
	priority := flags.String("priority", "", "`value` of the Priority header, such as u=1")
	c, err := parseClient(flags, "target")
	if err != nil {
		return err
	}
	s, err := c.dial(true)
	if err != nil {
		return err
	}
	defer s.close()
	stream, err := s.connect(*target, *priority)
	if err == nil {
		err = join(stream)
	}
	if reset, ok := errors.AsType[*quic.StreamError](err); ok && reset.Remote {
		return fmt.Errorf("reset %#x", uint64(reset.ErrorCode))
	}
	return err
}

func join(stream *http3.RequestStream) error {
	moved := func() { stream.SetDeadline(time.Now().Add(silenceLimit)) }
	moved()
	farFIN, uploaded := make(chan struct{}), make(chan error, 1)
	go func() { uploaded <- upload(stream, farFIN, moved) }()

	buffer := make([]byte, copyBuffer)
	for {
		n, err := stream.Read(buffer)
		if _, err := os.Stdout.Write(buffer[:n]); err != nil {
			return err
		}
		moved()
		if err == io.EOF {
			break
		}
		if err != nil {
			return err
		}
	}
	os.Stdout.Close()
	close(farFIN)
	err := <-uploaded
	// A server that has answered in full may decline the rest (RFC 9114 §4.1).
	if err != nil && !errors.Is(err, &http3.Error{Remote: true, ErrorCode: http3.ErrCodeNoError}) {
		return err
	}
	time.Sleep(linger)
	return nil
}

func upload(stream *http3.RequestStream, farFIN <-chan struct{}, moved func()) error {
	type chunk struct {
		data []byte
		err  error
	}
	// A read of stdin cannot be interrupted, so it runs apart. Two buffers suffice, since the channel
	// takes one only after the other has been written.
	chunks := make(chan chunk)
	go func() {
		for this, next := make([]byte, copyBuffer), make([]byte, copyBuffer); ; this, next = next, this {
			n, err := os.Stdin.Read(this)
			chunks <- chunk{this[:n], err}
		}
	}()
	for {
		var c chunk
		select {
		case c = <-chunks:
		case <-farFIN:
			select {
			case c = <-chunks:
			case <-time.After(afterFIN):
				c.err = io.EOF
			}
		}
		if c.err == io.EOF {
			// Close fails only after STOP_SENDING, when there is nothing left to finish.
			stream.Close()
			return nil
		}
		if c.err != nil {
			stream.CancelWrite(quic.StreamErrorCode(http3.ErrCodeRequestCanceled))
			return c.err
		}
		if _, err := stream.Write(c.data); err != nil {
			return err
		}
		moved()
	}
}
