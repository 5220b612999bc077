// What every client subcommand shares: its flags, the connection to the proxy, and opening a tunnel.

package main

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"flag"
	"fmt"
	"net"
	"net/http"
	"net/url"
	"os"
	"strings"
	"time"

	"github.com/quic-go/quic-go"
	"github.com/quic-go/quic-go/http3"
)

const (
	// patience bounds a wait for a handshake, an answer or progress.
	patience = 10 * time.Second

	// A packet of each size fits into a datagram of the next, after the 37 bytes that quic-go
	// reserves, the quarter stream ID and the context ID.
	innerPacket  = 1200
	middlePacket = 1280
	outerPacket  = 1350

	noError = quic.ApplicationErrorCode(http3.ErrCodeNoError)
)

type client struct {
	ca, proxy, auth string
	roots           *x509.CertPool
}

// parseClient adds the common flags to the subcommand's own and parses them all.
func parseClient(flags *flag.FlagSet, required ...string) (*client, error) {
	c := &client{roots: x509.NewCertPool()}
	flags.StringVar(&c.ca, "ca", "", "PEM `file` of the authorities to trust")
	flags.StringVar(&c.proxy, "proxy", "", "the proxy's `host:port`")
	flags.StringVar(&c.auth, "auth", "", "`value` of Proxy-Authorization")
	if err := parse(flags, append(required, "ca", "proxy")...); err != nil {
		return nil, err
	}
	pem, err := os.ReadFile(c.ca)
	if err != nil {
		return nil, err
	}
	if !c.roots.AppendCertsFromPEM(pem) {
		return nil, fmt.Errorf("%s holds no PEM certificate", c.ca)
	}
	return c, nil
}

// quicConfig starts with wide windows, so that a short benchmark does not measure their growth.
func quicConfig(packetSize uint16) *quic.Config {
	return &quic.Config{
		InitialPacketSize:              packetSize,
		EnableDatagrams:                true,
		InitialStreamReceiveWindow:     8 << 20,
		MaxStreamReceiveWindow:         16 << 20,
		InitialConnectionReceiveWindow: 32 << 20,
		MaxConnectionReceiveWindow:     64 << 20,
	}
}

func (c *client) tlsConfig(address string) *tls.Config {
	// An address that does not split fails when it is dialled.
	host, _, _ := net.SplitHostPort(address)
	return &tls.Config{RootCAs: c.roots, ServerName: host, NextProtos: []string{http3.NextProtoH3}}
}

func (c *client) dialQUIC(address string, config *quic.Config) (*quic.Conn, error) {
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	conn, err := quic.DialAddr(ctx, address, c.tlsConfig(address), config)
	if err != nil {
		return nil, fmt.Errorf("handshake with %s: %w", address, err)
	}
	return conn, nil
}

func (c *client) header() http.Header {
	header := http.Header{}
	if c.auth != "" {
		header.Set("Proxy-Authorization", c.auth)
	}
	return header
}

// A session is an HTTP/3 connection whose peer's SETTINGS have arrived.
type session struct {
	*http3.ClientConn
	client    *client
	authority string
	datagrams bool // both sides set SETTINGS_H3_DATAGRAM
}

func (c *client) dial(datagrams bool) (*session, error) {
	conn, err := c.dialQUIC(c.proxy, quicConfig(outerPacket))
	if err != nil {
		return nil, err
	}
	return c.start(conn, c.proxy, datagrams)
}

func (c *client) start(conn *quic.Conn, authority string, datagrams bool) (*session, error) {
	transport := http3.Transport{EnableDatagrams: datagrams, DisableCompression: true}
	s := &session{ClientConn: transport.NewClientConn(conn), client: c, authority: authority}
	select {
	case <-s.ReceivedSettings():
		s.datagrams = datagrams && s.Settings().EnableDatagrams
		return s, nil
	case <-conn.Context().Done():
		return nil, fmt.Errorf("waiting for SETTINGS from %s: %w", authority, context.Cause(conn.Context()))
	case <-time.After(patience):
		s.close()
		return nil, fmt.Errorf("%s sent no SETTINGS", authority)
	}
}

func (s *session) close() { s.CloseWithError(noError, "") }

func (s *session) connect(target, priority string) (*http3.RequestStream, error) {
	header := s.client.header()
	if priority != "" {
		header.Set("Priority", priority)
	}
	return s.open(&http.Request{Method: http.MethodConnect, URL: &url.URL{Host: target}, Header: header})
}

func (s *session) connectUDP(target string) (*udpTunnel, error) {
	path, err := udpPath(target)
	if err != nil {
		return nil, err
	}
	request, err := http.NewRequest(http.MethodConnect, "https://"+s.authority+path, nil)
	if err != nil {
		return nil, err
	}
	request.Proto = "connect-udp"
	request.Header = s.client.header()
	request.Header.Set(http3.CapsuleProtocolHeader, "?1")
	stream, err := s.open(request)
	if err != nil {
		return nil, err
	}
	return &udpTunnel{stream: stream, datagrams: s.datagrams}, nil
}

// open returns the stream of a request that the proxy has accepted.
func (s *session) open(request *http.Request) (*http3.RequestStream, error) {
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	stream, err := s.OpenRequestStream(ctx)
	if err != nil {
		return nil, fmt.Errorf("opening a stream: %w", err)
	}
	stream.SetDeadline(time.Now().Add(patience))
	if err := stream.SendRequestHeader(request); err != nil {
		return nil, fmt.Errorf("sending CONNECT: %w", err)
	}
	response, err := stream.ReadResponse()
	if err != nil {
		return nil, fmt.Errorf("waiting for the answer to CONNECT: %w", err)
	}
	if response.StatusCode/100 != 2 {
		return nil, refusalOf(response)
	}
	stream.SetDeadline(time.Time{})
	return stream, nil
}

type refusal struct {
	status      int
	proxyStatus string
}

func refusalOf(response *http.Response) refusal {
	return refusal{response.StatusCode, strings.Join(response.Header.Values("Proxy-Status"), ", ")}
}

func (r refusal) Error() string {
	return strings.TrimSpace(fmt.Sprintf("refused %d %s", r.status, r.proxyStatus))
}
