// The conformance run: how a case is judged. A case gets a connection of its own, and passes only if
// the error has both the right code and the right reach.

package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"net/http"
	"os"
	"time"

	"github.com/quic-go/quic-go"
	"github.com/quic-go/quic-go/http3"
)

// settle gives a server the time to object to something that it should ignore.
const settle = 50 * time.Millisecond

// An act misbehaves, and returns the request stream on which it did so, if any.
type act func(*rawConn) (*rawStream, error)

// A verdict is what a server must do about an act.
type verdict struct {
	want  string
	judge func(*rawConn, *rawStream) error // the error describes what happened instead
}

type testCase struct {
	name    string
	verdict verdict
	act     act
}

func runMalformed(flags *flag.FlagSet) error {
	target := flags.String("target", "", "a TCP echo server's `host:port`")
	c, err := parseClient(flags, "target")
	if err != nil {
		return err
	}
	// If a good request fails, the cases would say nothing about the server.
	baseline := testCase{verdict: ignored, act: onControl(goodSettings)}
	if err := baseline.run(c, *target); err != nil {
		return err
	}
	failed := 0
	for _, test := range cases {
		if err := test.run(c, *target); err != nil {
			fmt.Printf("FAILED %s: got %v, want %s\n", test.name, err, test.verdict.want)
			failed++
		} else {
			fmt.Println("ok", test.name)
		}
	}
	if failed > 0 {
		return fmt.Errorf("%d of %d cases failed", failed, len(cases))
	}
	return nil
}

func (t testCase) run(c *client, target string) error {
	r, err := c.dialRaw(target)
	if err != nil {
		return err
	}
	defer r.close()
	stream, err := t.act(r)
	if err != nil {
		return describe(err)
	}
	return t.verdict.judge(r, stream)
}

func closes(code http3.ErrCode) verdict {
	return verdict{"connection error " + codeName(code), func(r *rawConn, stream *rawStream) error {
		select {
		case <-r.Context().Done():
			cause := context.Cause(r.Context())
			if errors.Is(cause, &quic.ApplicationError{Remote: true, ErrorCode: quic.ApplicationErrorCode(code)}) {
				return nil
			}
			return describe(cause)
		case <-time.After(verdictWait):
		}
		if stream != nil {
			stream.SetReadDeadline(time.Now().Add(settle))
			return stream.describe(stream.drain())
		}
		if r.err != nil {
			return describe(r.err)
		}
		return errors.New("an open connection")
	}}
}

func resets(code http3.ErrCode) verdict {
	return verdict{"stream error " + codeName(code), func(r *rawConn, stream *rawStream) error {
		if end := stream.drain(); !stream.endedWith(end, code) {
			return stream.describe(end)
		}
		return r.stillWorks()
	}}
}

// RFC 9114 §4.2.2 offers the status, and §10.5 the code.
var tooLarge = verdict{"status 431 or " + resets(http3.ErrCodeExcessiveLoad).want, func(r *rawConn, stream *rawStream) error {
	end := stream.drain()
	if stream.status != http.StatusRequestHeaderFieldsTooLarge && !stream.endedWith(end, http3.ErrCodeExcessiveLoad) {
		return stream.describe(end)
	}
	return r.stillWorks()
}}

var ignored = verdict{"no effect", func(r *rawConn, _ *rawStream) error {
	time.Sleep(settle)
	return r.stillWorks()
}}

func (r *rawConn) stillWorks() error {
	stream, err := r.tunnel(r.connectFields())
	if err == nil {
		err = stream.echoes()
	}
	if err != nil {
		return fmt.Errorf("%w on a good CONNECT", describe(err))
	}
	return stream.Close()
}

func (s *rawStream) echoes() error {
	const text = "still there?"
	if _, err := s.Write(frame(frameData, []byte(text))); err != nil {
		return err
	}
	echo := make([]byte, len(text))
	if _, err := io.ReadFull(s, echo); err != nil {
		return err
	}
	if string(echo) != text {
		return fmt.Errorf("the echo %q", echo)
	}
	return nil
}

// drain returns nil if the stream ends with FIN.
func (s *rawStream) drain() error {
	_, err := io.Copy(io.Discard, s)
	return err
}

// endedWith also accepts a whole error response with the code in STOP_SENDING (RFC 9114 §4.1.2).
func (s *rawStream) endedWith(end error, code http3.ErrCode) bool {
	if end == nil && s.status >= 400 {
		select {
		case <-s.Context().Done():
			end = context.Cause(s.Context())
		case <-time.After(verdictWait):
		}
	}
	reset, ok := errors.AsType[*quic.StreamError](end)
	return ok && reset.Remote && reset.ErrorCode == quic.StreamErrorCode(code)
}

func (s *rawStream) describe(end error) error {
	if s.status == 0 {
		return describe(end)
	}
	return fmt.Errorf("status %d and %w", s.status, describe(end))
}

func describe(err error) error {
	if closed, ok := errors.AsType[*quic.ApplicationError](err); ok && closed.Remote {
		return errors.New("connection error " + codeName(http3.ErrCode(closed.ErrorCode)))
	}
	if reset, ok := errors.AsType[*quic.StreamError](err); ok && reset.Remote {
		return errors.New("stream error " + codeName(http3.ErrCode(reset.ErrorCode)))
	}
	if err == nil || err == io.EOF {
		return errors.New("FIN")
	}
	if errors.Is(err, os.ErrDeadlineExceeded) {
		return errors.New("silence")
	}
	return err
}

// errCodeEncoderStream is from RFC 9204 §6. The http3 package has no name for it.
const errCodeEncoderStream http3.ErrCode = 0x201

func codeName(code http3.ErrCode) string {
	name := code.String()
	switch code {
	case errCodeEncoderStream:
		name = "QPACK_ENCODER_STREAM_ERROR"
	case http3.ErrCodeRequestIncomplete:
		name = "H3_REQUEST_INCOMPLETE" // The http3 package swaps the RFC's words.
	}
	return fmt.Sprintf("%s (%#x)", name, uint64(code))
}
