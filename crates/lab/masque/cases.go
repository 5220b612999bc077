// The conformance run: what each case sends. A bare section number is one of RFC 9114.

package main

import (
	"runtime"
	"slices"
	"strings"
	"time"

	"github.com/quic-go/quic-go"
	"github.com/quic-go/quic-go/http3"
)

const maxCancels = 5000

var (
	unexpected    = closes(http3.ErrCodeFrameUnexpected)
	badSettings   = closes(http3.ErrCodeSettingsError)
	undecodable   = closes(http3.ErrCodeQPACKDecompressionFailed)
	malformed     = resets(http3.ErrCodeMessageError)
	unknownFrame  = frame(grease, []byte("unknown"))
	trailerFields = []string{"x-late", "1"}
)

var cases = []testCase{
	// §6.2, §7.2.4 and RFC 9297 §2.1.1.
	{"control-without-settings", closes(http3.ErrCodeMissingSettings), onControl(frame(frameMaxPushID, varints(0)))},
	{"second-settings", unexpected, onControl(goodSettings, goodSettings)},
	{"duplicate-setting", badSettings, onControl(settings(settingDatagram, 1, settingDatagram, 1))},
	{"http2-setting", badSettings, onControl(settings(0x02, 0))},
	{"datagram-setting-2", badSettings, onControl(settings(settingDatagram, 2))},
	{"second-control-stream", closes(http3.ErrCodeStreamCreationError), onUni(streamControl, goodSettings)},
	{"closed-control-stream", closes(http3.ErrCodeClosedCriticalStream), closeControl},
	{"data-on-control", unexpected, onControl(goodSettings, frame(frameData, []byte("x")))},
	{"headers-on-control", unexpected, onControl(goodSettings, headers(trailerFields))},
	{"push-stream", closes(http3.ErrCodeStreamCreationError), onUni(streamPush, varints(0))},

	// §4.1, §4.4, §7.1 and §7.2.8.
	{"data-before-headers", unexpected, onRequest(frame(frameData, []byte("x")))},
	{"settings-on-request", unexpected, onRequest(goodSettings)},
	{"http2-frame-0x2", unexpected, onRequest(frame(0x02, make([]byte, 5)))},
	{"http2-frame-0x6", unexpected, onRequest(frame(0x06, make([]byte, 8)))},
	{"http2-frame-0x8", unexpected, onRequest(frame(0x08, []byte{0, 0, 0, 1}))},
	{"http2-frame-0x9", unexpected, onRequest(frame(0x09, nil))},
	{"truncated-headers", closes(http3.ErrCodeFrameError), thenFIN(onRequest(varints(frameHeaders, 20, 0, 0)))},
	{"truncated-data", closes(http3.ErrCodeFrameError), thenFIN(onTunnel(varints(frameData, 20, 0, 0)))},
	{"fin-without-headers", resets(http3.ErrCodeRequestIncomplete), thenFIN(onRequest(nil))},
	{"headers-after-connect", unexpected, onTunnel(headers(trailerFields))},

	// RFC 9204 §2.2.3, §3.1, §4.3.1 and §4.5.1.1, and RFC 7541 §5.2.
	{"dynamic-reference", undecodable, withFieldLine(0x80)},
	{"required-insert-count", undecodable, onRequest(frame(frameHeaders, []byte{0x02, 0x00, 0x80}))},
	// The static table ends at index 98.
	{"bad-static-index", undecodable, withFieldLine(0xff, 99-63)},
	// user-agent (index 95) is "a" (00011), padded with zeros where ones belong.
	{"bad-huffman-padding", undecodable, withFieldLine(0x5f, 95-15, 0x81, 0b00011_000)},
	{"encoder-capacity", closes(errCodeEncoderStream), onUni(streamEncoder, []byte{0x20 | 1})},

	// §4.1.2 to §4.4.
	{"uppercase-name", malformed, connectWith("X-Upper", "1")},
	{"pseudo-after-regular", malformed, withFields(func(r *rawConn) []string {
		return r.fields(":method", "CONNECT", "x-early", "1", ":authority", r.target)
	})},
	{"duplicate-pseudo", malformed, connectWith(":method", "CONNECT")},
	{"unknown-pseudo", malformed, connectWith(":unknown", "1")},
	{"connection-header", malformed, connectWith("connection", "keep-alive")},
	{"connect-with-path", malformed, connectWith(":path", "/")},
	{"connect-without-authority", malformed, withFields(func(r *rawConn) []string {
		return r.fields(":method", "CONNECT")
	})},
	{"content-length-too-large", malformed, thenFIN(postFourBytesAs("10"))},
	{"content-length-too-small", malformed, thenFIN(postFourBytesAs("2"))},
	// Huffman's code has 8 bits for X and 5 for a, so the second is over the limit only once decoded.
	{"large-field-section", tooLarge, connectWith("x-large", strings.Repeat("X", fieldSectionLimit+1024))},
	{"large-decoded-section", tooLarge, connectWith("x-large", strings.Repeat("a", fieldSectionLimit+1024))},

	// RFC 9297 §2.1 and §3.3.
	{"empty-datagram", closes(http3.ErrCodeDatagramError), asDatagram(nil)},
	{"quarter-stream-id-too-large", closes(http3.ErrCodeDatagramError), asDatagram(varints(1<<60, 0))},
	{"truncated-capsule", malformed, thenFIN(startCapsule)},

	// §9 and RFC 9297 §2.1.
	{"unknown-frame-on-control", ignored, onControl(goodSettings, unknownFrame)},
	{"unknown-frame-on-request", ignored, unknownFramesAroundHeaders},
	{"unknown-setting", ignored, onControl(settings(grease, 7, settingDatagram, 1))},
	{"unknown-stream-type", ignored, onUni(grease, []byte("unknown"))},
	// The stream is within any likely limit, since one beyond it may be answered with H3_ID_ERROR.
	{"datagram-without-stream", ignored, asDatagram(varints(8, 0, 0))},

	// §10.5.
	{"cancel", closes(http3.ErrCodeExcessiveLoad), cancelMany},
}

func onControl(frames ...[]byte) act {
	return func(r *rawConn) (*rawStream, error) {
		r.uni(streamControl, frames...)
		return nil, nil
	}
}

func closeControl(r *rawConn) (*rawStream, error) {
	if control := r.uni(streamControl, goodSettings); control != nil {
		control.Close()
	}
	return nil, nil
}

// afterSettings starts a connection properly before it acts.
func afterSettings(then act) act {
	return func(r *rawConn) (*rawStream, error) {
		if r.uni(streamControl, goodSettings); r.err != nil {
			return nil, r.err
		}
		return then(r)
	}
}

func thenFIN(first act) act {
	return func(r *rawConn) (*rawStream, error) {
		stream, err := first(r)
		if err == nil {
			stream.Close()
		}
		return stream, err
	}
}

func onUni(kind uint64, content []byte) act {
	return afterSettings(func(r *rawConn) (*rawStream, error) {
		r.uni(kind, content)
		return nil, nil
	})
}

func onRequest(content []byte) act {
	return afterSettings(func(r *rawConn) (*rawStream, error) { return r.request(content) })
}

func onTunnel(content []byte) act {
	return afterSettings(func(r *rawConn) (*rawStream, error) {
		stream, err := r.tunnel(r.connectFields())
		if err == nil {
			r.write(stream, content)
		}
		return stream, err
	})
}

func withFields(fields func(*rawConn) []string) act {
	return afterSettings(func(r *rawConn) (*rawStream, error) { return r.request(headers(fields(r))) })
}

func connectWith(name, value string) act {
	return withFields(func(r *rawConn) []string { return r.connectFields(name, value) })
}

// withFieldLine appends encoded bytes to a good CONNECT.
func withFieldLine(line ...byte) act {
	return afterSettings(func(r *rawConn) (*rawStream, error) {
		return r.request(frame(frameHeaders, slices.Concat(section(r.connectFields()), line)))
	})
}

func postFourBytesAs(length string) act {
	return afterSettings(func(r *rawConn) (*rawStream, error) {
		fields := r.fields(":method", "POST", ":scheme", "http", ":authority", r.target, ":path", "/", "content-length", length)
		return r.request(headers(fields), frame(frameData, []byte("four")))
	})
}

func asDatagram(content []byte) act {
	return afterSettings(func(r *rawConn) (*rawStream, error) {
		// A datagram that overtook SETTINGS could rightly be dropped unread.
		if err := r.stillWorks(); err != nil {
			return nil, err
		}
		return nil, r.SendDatagram(content)
	})
}

// startCapsule sends no whole payload, so nothing need listen on the target's UDP port.
var startCapsule = afterSettings(func(r *rawConn) (*rawStream, error) {
	path, err := udpPath(r.target)
	if err != nil {
		return nil, err
	}
	// Extended CONNECT must wait for the server's SETTINGS (RFC 9220 §3), sent before any response.
	if err := r.stillWorks(); err != nil {
		return nil, err
	}
	stream, err := r.tunnel(r.fields(":method", "CONNECT", ":protocol", "connect-udp", ":scheme", "https",
		":authority", r.client.proxy, ":path", path, "capsule-protocol", "?1"))
	if err == nil {
		r.write(stream, frame(frameData, varints(capsuleDatagram, 20, 0, 0)))
	}
	return stream, err
})

var unknownFramesAroundHeaders = afterSettings(func(r *rawConn) (*rawStream, error) {
	stream, err := r.request(unknownFrame, headers(r.connectFields()), unknownFrame)
	if err != nil {
		return nil, err
	}
	if err := stream.accepted(); err != nil {
		return nil, err
	}
	r.write(stream, unknownFrame)
	return stream, stream.echoes()
})

var cancelMany = afterSettings(func(r *rawConn) (*rawStream, error) {
	request := headers(r.connectFields())
	end := time.Now().Add(patience)
	for i := 0; i < maxCancels && time.Now().Before(end); i++ {
		sent := r.ConnectionStats().PacketsSent
		stream, err := r.request(request)
		if err != nil {
			r.note(err)
			break
		}
		// A reset discards what is unsent, and a request that never left costs the server nothing.
		for limit := time.Now().Add(time.Millisecond); r.ConnectionStats().PacketsSent == sent && time.Now().Before(limit); {
			runtime.Gosched()
		}
		stream.CancelWrite(quic.StreamErrorCode(http3.ErrCodeRequestCanceled))
		stream.CancelRead(quic.StreamErrorCode(http3.ErrCodeRequestCanceled))
	}
	return nil, nil
})
