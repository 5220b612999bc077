// The proxy that farspan is compared with. It has no policy and no authentication, so it belongs on
// loopback or in a test's network namespace.

package main

import (
	"context"
	"errors"
	"flag"
	"io"
	"maps"
	"net"
	"net/http"
	"strconv"
	"syscall"

	"github.com/quic-go/quic-go"
	"github.com/quic-go/quic-go/http3"
)

// copyBuffer is large enough that system calls on the TCP side cost little beside QUIC.
const copyBuffer = 128 << 10

var (
	dialer   = net.Dialer{Timeout: patience}
	upstream = http.Transport{DialContext: dialer.DialContext, DisableCompression: true, ResponseHeaderTimeout: patience}
)

func runProxy(flags *flag.FlagSet) error {
	// The middle size carries 1,200 bytes at once, and still fits through another proxy. The first of
	// two proxies needs the outer size, or it drops the second's packets until it has probed the path.
	config := quicConfig(middlePacket)
	flags.Func("packet-size", "`bytes` in the first QUIC packets (default 1280)", func(text string) error {
		size, err := strconv.ParseUint(text, 10, 16)
		config.InitialPacketSize = uint16(size)
		return err
	})
	return serve(flags, config, func(w http.ResponseWriter, r *http.Request) {
		switch {
		case r.Method != http.MethodConnect:
			forward(w, r)
		case r.Proto == "connect-udp":
			proxyUDP(w, r)
		case r.Proto == "HTTP/3.0":
			proxyTCP(w, r)
		default:
			refuse(w, http.StatusNotImplemented, "http_request_error")
		}
	})
}

func proxyTCP(w http.ResponseWriter, r *http.Request) {
	conn, err := dialer.DialContext(r.Context(), "tcp", r.Host)
	if err != nil {
		refuseUnreachable(w, err)
		return
	}
	target := conn.(*net.TCPConn)
	defer target.Close()
	stream := accept(w)

	resetTarget := func() {
		target.SetLinger(0)
		target.Close()
	}
	// A failure in either direction resets both sides, which also wakes the other direction.
	pump := func(to io.Writer, from io.Reader, finish func() error) {
		// The wrappers hide ReadFrom and WriteTo, which would bring their own small buffer.
		_, err := io.CopyBuffer(struct{ io.Writer }{to}, struct{ io.Reader }{from}, make([]byte, copyBuffer))
		if err == nil {
			err = finish()
		}
		if err != nil {
			abort(stream, http3.ErrCodeConnectError)
			resetTarget()
		}
	}
	uploaded := make(chan struct{})
	go func() {
		defer close(uploaded)
		pump(target, stream, func() error {
			// This fails only after a reset, which the reading direction reports.
			target.CloseWrite()
			return nil
		})
	}()
	// A pump that waits on a silent target would not notice that the client has gone.
	stopWatching := context.AfterFunc(stream.Context(), resetTarget)
	pump(stream, target, func() error {
		stopWatching() // A FIN ends the stream's context too.
		return stream.Close()
	})
	<-uploaded
}

func proxyUDP(w http.ResponseWriter, r *http.Request) {
	address, ok := udpTarget(r.URL.Path)
	if !ok {
		refuse(w, http.StatusBadRequest, "http_request_error")
		return
	}
	peer := w.(http3.Settingser)
	select {
	case <-peer.ReceivedSettings():
	case <-r.Context().Done():
		return
	}
	conn, err := dialer.DialContext(r.Context(), "udp", address)
	if err != nil {
		refuseUnreachable(w, err)
		return
	}
	target := conn.(*net.UDPConn)
	defer target.Close()
	target.SetReadBuffer(4 << 20)
	w.Header().Set(http3.CapsuleProtocolHeader, "?1")
	stream := accept(w)
	tunnel := udpTunnel{stream: stream, datagrams: peer.Settings().EnableDatagrams}

	deliver := func(payload []byte) error {
		if _, err := target.Write(payload); !errors.Is(err, syscall.EMSGSIZE) {
			return err
		}
		return nil
	}
	ended := make(chan error, 3)
	go func() { ended <- tunnel.readCapsules(deliver) }()
	go func() {
		// Only the capsule reader knows whether a FIN fell between two capsules.
		if err := tunnel.readDatagrams(deliver); err != io.EOF {
			ended <- err
		}
	}()
	go func() { ended <- relayReplies(&tunnel, target) }()
	switch <-ended {
	case io.EOF:
		stream.Close()
	case io.ErrUnexpectedEOF, errNoContext:
		abort(stream, http3.ErrCodeMessageError)
	default:
		abort(stream, http3.ErrCodeConnectError)
	}
}

func relayReplies(tunnel *udpTunnel, target *net.UDPConn) error {
	// The first byte stays zero: it is the context ID.
	datagram := make([]byte, maxDatagram)
	for {
		n, err := target.Read(datagram[1:])
		if err != nil {
			return err
		}
		err = tunnel.send(datagram[:1+n])
		// What does not fit is dropped, or the inner path would seem wider than it is (RFC 9298 §6.1).
		if _, tooLarge := errors.AsType[*quic.DatagramTooLargeError](err); err != nil && !tooLarge {
			return err
		}
	}
}

func forward(w http.ResponseWriter, r *http.Request) {
	request := r.Clone(r.Context())
	request.RequestURI = ""
	request.URL.Scheme, request.URL.Host = "http", r.Host
	request.Header.Del("Proxy-Authorization")
	response, err := upstream.RoundTrip(request)
	if err != nil {
		refuseUnreachable(w, err)
		return
	}
	defer response.Body.Close()
	for _, name := range []string{"Connection", "Keep-Alive", "Proxy-Connection", "Upgrade"} {
		response.Header.Del(name)
	}
	maps.Copy(w.Header(), response.Header)
	w.WriteHeader(response.StatusCode)
	copyBody(w, response.Body)
}

func accept(w http.ResponseWriter) *http3.Stream {
	w.WriteHeader(http.StatusOK)
	w.(http.Flusher).Flush()
	stream, err := w.(http3.HTTPStreamer).HTTPStream()
	if err != nil {
		panic(http.ErrAbortHandler)
	}
	return stream
}

func abort(stream *http3.Stream, code http3.ErrCode) {
	stream.CancelWrite(quic.StreamErrorCode(code))
	stream.CancelRead(quic.StreamErrorCode(code))
}

func refuse(w http.ResponseWriter, status int, reason string) {
	w.Header().Set("Proxy-Status", "masque; error="+reason)
	w.WriteHeader(status)
}

func refuseUnreachable(w http.ResponseWriter, err error) {
	if _, ok := errors.AsType[*net.DNSError](err); ok {
		refuse(w, http.StatusBadGateway, "dns_error")
	} else if failure, ok := errors.AsType[net.Error](err); ok && failure.Timeout() {
		refuse(w, http.StatusGatewayTimeout, "connection_timeout")
	} else if errors.Is(err, syscall.ECONNREFUSED) {
		refuse(w, http.StatusBadGateway, "connection_refused")
	} else {
		refuse(w, http.StatusBadGateway, "destination_unavailable")
	}
}
