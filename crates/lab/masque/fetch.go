// A whole HTTP/3 exchange inside one CONNECT-UDP tunnel, or inside two nested ones.

package main

import (
	"bytes"
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/http"
	"strings"
	"time"

	"github.com/quic-go/quic-go"
)

func runFetch(flags *flag.FlagSet) error {
	target := flags.String("target", "", "the origin's `host:port`")
	size := flags.Uint("size", 1<<16, "`bytes` to post")
	c, err := parseClient(flags, "target")
	if err != nil {
		return err
	}
	hops := append(strings.Split(c.proxy, ","), *target)
	sizes := []uint16{outerPacket, middlePacket, innerPacket}
	if len(hops) > len(sizes) {
		return errors.New("-proxy takes one or two addresses")
	}
	sizes = sizes[len(sizes)-len(hops):]

	conn, err := c.dialQUIC(hops[0], quicConfig(sizes[0]))
	if err != nil {
		return err
	}
	for i := 0; ; i++ {
		s, err := c.start(conn, hops[i], true)
		if err != nil {
			return err
		}
		defer s.close()
		if i == len(hops)-1 {
			return s.post(*size)
		}
		if conn, err = s.dialThrough(hops[i+1], sizes[i+1]); err != nil {
			return err
		}
	}
}

func (s *session) dialThrough(address string, packetSize uint16) (*quic.Conn, error) {
	if !s.datagrams {
		return nil, fmt.Errorf("%s did not set SETTINGS_H3_DATAGRAM", s.authority)
	}
	tunnel, err := s.connectUDP(address)
	if err != nil {
		return nil, err
	}
	config := quicConfig(packetSize)
	config.DisablePathMTUDiscovery = true
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	transport := &quic.Transport{Conn: newTunnelSocket(tunnel, address)}
	conn, err := transport.Dial(ctx, tunnelAddress(address), s.client.tlsConfig(address), config)
	if err != nil {
		return nil, fmt.Errorf("handshake with %s through %s: %w", address, s.authority, err)
	}
	return conn, nil
}

func (s *session) post(size uint) error {
	sent := make([]byte, size)
	rand.NewChaCha8([32]byte{}).Read(sent)
	ctx, cancel := context.WithTimeout(context.Background(), 3*patience)
	defer cancel()
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, "https://"+s.authority+"/", bytes.NewReader(sent))
	if err != nil {
		return err
	}
	response, err := s.RoundTrip(request)
	if err != nil {
		return fmt.Errorf("posting: %w", err)
	}
	if response.StatusCode != http.StatusOK {
		return fmt.Errorf("the origin answered %d", response.StatusCode)
	}
	echoed, err := io.ReadAll(response.Body)
	if err != nil {
		return fmt.Errorf("after %d bytes of the echo: %w", len(echoed), err)
	}
	if !bytes.Equal(echoed, sent) {
		return fmt.Errorf("the echo of %d bytes differs from the %d sent", len(echoed), size)
	}
	fmt.Println("ok")
	return nil
}

// A tunnelSocket lets QUIC run over a tunnel. It lives as long as the connection that carries it.
type tunnelSocket struct {
	tunnel  *udpTunnel
	peer    tunnelAddress
	packets chan []byte
	ended   chan error
}

func newTunnelSocket(tunnel *udpTunnel, peer string) *tunnelSocket {
	s := &tunnelSocket{tunnel, tunnelAddress(peer), make(chan []byte, 1024), make(chan error, 2)}
	deliver := func(payload []byte) error {
		select {
		case s.packets <- bytes.Clone(payload):
		default: // A full socket drops.
		}
		return nil
	}
	go func() { s.ended <- tunnel.readCapsules(deliver) }()
	go func() { s.ended <- tunnel.readDatagrams(deliver) }()
	return s
}

func (s *tunnelSocket) ReadFrom(packet []byte) (int, net.Addr, error) {
	select {
	case payload := <-s.packets:
		return copy(packet, payload), s.peer, nil
	case err := <-s.ended:
		return 0, nil, fmt.Errorf("the tunnel to %s ended: %v", s.peer, err)
	}
}

func (s *tunnelSocket) WriteTo(packet []byte, _ net.Addr) (int, error) {
	return len(packet), s.tunnel.send(append([]byte{0}, packet...))
}

func (s *tunnelSocket) LocalAddr() net.Addr { return "to " + s.peer }

// quic-go needs these only to close a Transport, and these Transports end with the process.
func (*tunnelSocket) Close() error                     { return nil }
func (*tunnelSocket) SetDeadline(time.Time) error      { return nil }
func (*tunnelSocket) SetReadDeadline(time.Time) error  { return nil }
func (*tunnelSocket) SetWriteDeadline(time.Time) error { return nil }

// A tunnelAddress stays a string, because resolving it is the proxy's job.
type tunnelAddress string

func (tunnelAddress) Network() string  { return "connect-udp" }
func (a tunnelAddress) String() string { return string(a) }
