// An HTTP/3 client on bare QUIC streams, for what the http3 package refuses to send.

package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strconv"
	"time"

	"github.com/quic-go/qpack"
	"github.com/quic-go/quic-go"
	"github.com/quic-go/quic-go/quicvarint"
)

// verdictWait bounds each wait on a raw connection. It is short, since a server may fail many cases.
const verdictWait = 3 * time.Second

// A rawConn keeps the first error in sending rather than returning it: a server may rightly hang up
// before all of a bad message is out, so what it answers matters more.
type rawConn struct {
	*quic.Conn
	client *client
	target string
	err    error
}

// dialRaw sends nothing after the handshake, not even SETTINGS.
func (c *client) dialRaw(target string) (*rawConn, error) {
	conn, err := c.dialQUIC(c.proxy, quicConfig(outerPacket))
	if err != nil {
		return nil, err
	}
	return &rawConn{Conn: conn, client: c, target: target}, nil
}

func (r *rawConn) close() { r.CloseWithError(noError, "") }

func (r *rawConn) note(err error) {
	if r.err == nil {
		r.err = err
	}
}

func (r *rawConn) write(stream io.Writer, parts ...[]byte) {
	if r.err == nil {
		_, r.err = stream.Write(slices.Concat(parts...))
	}
}

// uni opens a unidirectional stream. It returns nil only with r.err set.
func (r *rawConn) uni(kind uint64, parts ...[]byte) *quic.SendStream {
	ctx, cancel := context.WithTimeout(context.Background(), verdictWait)
	defer cancel()
	stream, err := r.OpenUniStreamSync(ctx)
	if err != nil {
		r.note(err)
		return nil
	}
	r.write(stream, varints(kind), slices.Concat(parts...))
	return stream
}

// request opens a request stream. An error in writing shows again when the stream is read.
func (r *rawConn) request(parts ...[]byte) (*rawStream, error) {
	ctx, cancel := context.WithTimeout(context.Background(), verdictWait)
	defer cancel()
	stream, err := r.OpenStreamSync(ctx)
	if err != nil {
		return nil, err
	}
	stream.SetDeadline(time.Now().Add(verdictWait))
	stream.Write(slices.Concat(parts...))
	return &rawStream{Stream: stream}, nil
}

// fields adds the credentials, so that a request has no fault but the intended one.
func (r *rawConn) fields(fields ...string) []string {
	if r.client.auth == "" {
		return fields
	}
	return slices.Concat(fields, []string{"proxy-authorization", r.client.auth})
}

func (r *rawConn) connectFields(more ...string) []string {
	return r.fields(append([]string{":method", "CONNECT", ":authority", r.target}, more...)...)
}

// tunnel returns the stream of a request that the proxy has accepted.
func (r *rawConn) tunnel(fields []string) (*rawStream, error) {
	stream, err := r.request(headers(fields))
	if err != nil {
		return nil, err
	}
	return stream, stream.accepted()
}

// A rawStream reads as the content of its DATA frames, and writes bytes as they are.
type rawStream struct {
	*quic.Stream
	status      int
	proxyStatus string
	unread      uint64 // of the current DATA frame
}

func (s *rawStream) accepted() error {
	for s.status < 200 {
		if err := s.nextFrame(); err != nil {
			return err
		}
		if s.unread > 0 {
			return errors.New("DATA before a response")
		}
	}
	if s.status/100 != 2 {
		return refusal{s.status, s.proxyStatus}
	}
	return nil
}

func (s *rawStream) Read(b []byte) (int, error) {
	for s.unread == 0 {
		if err := s.nextFrame(); err != nil {
			return 0, err
		}
	}
	n, err := s.Stream.Read(b[:min(uint64(len(b)), s.unread)])
	s.unread -= uint64(n)
	return n, err
}

// nextFrame consumes a whole frame, or only the header of a DATA frame.
func (s *rawStream) nextFrame() error {
	reader := quicvarint.NewReader(s.Stream)
	kind, err := quicvarint.Read(reader)
	if err != nil {
		return err
	}
	length, err := quicvarint.Read(reader)
	if err != nil {
		return err
	}
	if kind == frameData {
		s.unread = length
		return nil
	}
	if length > fieldSectionLimit {
		return fmt.Errorf("a frame of type %#x and %d bytes", kind, length)
	}
	payload := make([]byte, length)
	if _, err := io.ReadFull(s.Stream, payload); err != nil || kind != frameHeaders {
		return err
	}
	for next := qpack.NewDecoder().Decode(payload); ; {
		switch field, err := next(); {
		case err == io.EOF:
			return nil
		case err != nil:
			return err
		case field.Name == ":status":
			if s.status, err = strconv.Atoi(field.Value); err != nil {
				return err
			}
		case field.Name == "proxy-status":
			s.proxyStatus = field.Value
		}
	}
}
