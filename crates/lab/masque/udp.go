// UDP payloads on a request stream (RFC 9297 and 9298), for either end of a tunnel.

package main

import (
	"bufio"
	"context"
	"errors"
	"io"
	"net"
	"net/url"
	"slices"
	"strings"

	"github.com/quic-go/quic-go/http3"
	"github.com/quic-go/quic-go/quicvarint"
)

const (
	udpPrefix       = "/.well-known/masque/udp/"
	capsuleDatagram = 0x00
	// maxDatagram is the longest context ID and the largest payload of RFC 9298 §5.
	maxDatagram = 8 + 65527
)

var errNoContext = errors.New("an HTTP datagram has no context ID")

type udpTunnel struct {
	stream interface {
		io.ReadWriter
		SendDatagram([]byte) error
		ReceiveDatagram(context.Context) ([]byte, error)
	}
	datagrams bool // QUIC datagrams may be sent
}

// send takes a datagram that already starts with its context ID, which spares the caller a copy.
func (t *udpTunnel) send(datagram []byte) error {
	if t.datagrams {
		return t.stream.SendDatagram(datagram)
	}
	_, err := t.stream.Write(frame(capsuleDatagram, datagram))
	return err
}

// readDatagrams delivers payloads from QUIC datagrams. It depends on readCapsules running too, since
// only a read notices that the stream has ended.
func (t *udpTunnel) readDatagrams(deliver func([]byte) error) error {
	for {
		datagram, err := t.stream.ReceiveDatagram(context.Background())
		if err != nil {
			return err
		}
		if err := unwrap(datagram, deliver); err != nil {
			return err
		}
	}
}

// readCapsules lends deliver each payload on the stream. It returns io.EOF after a clean end.
func (t *udpTunnel) readCapsules(deliver func([]byte) error) error {
	parser := http3.NewCapsuleParser(bufio.NewReader(t.stream))
	var datagram []byte
	for {
		kind, capsule, err := parser.Next()
		if err != nil {
			return err
		}
		if kind != capsuleDatagram || capsule.Remaining() > maxDatagram {
			if err := capsule.Discard(); err != nil {
				return err
			}
			continue
		}
		size := int(capsule.Remaining())
		datagram = slices.Grow(datagram[:0], size)[:size]
		if _, err := io.ReadFull(capsule, datagram); err != nil {
			return err
		}
		if err := unwrap(datagram, deliver); err != nil {
			return err
		}
	}
}

func unwrap(datagram []byte, deliver func([]byte) error) error {
	id, n, err := quicvarint.Parse(datagram)
	if err != nil {
		return errNoContext
	}
	if id != 0 {
		return nil
	}
	return deliver(datagram[n:])
}

func udpPath(target string) (string, error) {
	host, port, err := net.SplitHostPort(target)
	return udpPrefix + url.QueryEscape(host) + "/" + port + "/", err
}

// udpTarget takes a path that has been percent-decoded.
func udpTarget(path string) (string, bool) {
	rest, ok := strings.CutPrefix(path, udpPrefix)
	parts := strings.Split(rest, "/")
	if !ok || len(parts) != 3 || parts[0] == "" || parts[2] != "" {
		return "", false
	}
	return net.JoinHostPort(parts[0], parts[1]), true
}
