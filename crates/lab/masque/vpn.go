// Other people's VPNs, each on a TUN device that the caller gives addresses and routes:
// both ends of connect-ip-go, and wireguard-go.

package main

import (
	"context"
	"crypto/ecdh"
	"crypto/sha256"
	"flag"
	"fmt"
	"net/http"
	"net/netip"
	"strings"

	connectip "github.com/quic-go/connect-ip-go"
	"github.com/yosida95/uritemplate/v3"
	"golang.zx2c4.com/wireguard/conn"
	"golang.zx2c4.com/wireguard/device"
	"golang.zx2c4.com/wireguard/tun"
)

const (
	deviceName = "peer0"
	// headroom is for the header that the device puts before a packet.
	headroom = 16
)

func runIPClient(flags *flag.FlagSet) error {
	c, err := parseClient(flags)
	if err != nil {
		return err
	}
	ctx := context.Background()
	// The library takes no template with variables.
	request, err := connectip.NewRequest(ctx, uritemplate.MustNew("https://"+c.proxy+"/.well-known/masque/ip/*/*/"))
	if err != nil {
		return err
	}
	request.Header().Set("Authorization", c.auth)
	transport := connectip.Transport{TLSClientConfig: c.tlsConfig(c.proxy), QUICConfig: quicConfig(outerPacket)}
	tunnel, _, err := transport.Dial(request)
	if err != nil {
		return err
	}
	ids, err := tunnel.RequestAddresses(prefixes("0.0.0.0/32,::/128"))
	if err != nil {
		return err
	}
	var assigned []connectip.AssignedAddress
	for len(assigned) == 0 || assigned[0].RequestID != ids[0] {
		if assigned, err = tunnel.ReceiveAddressAssignment(ctx); err != nil {
			return err
		}
	}
	routes, err := tunnel.Routes(ctx)
	if err != nil {
		return err
	}
	link, err := tun.CreateTUN(deviceName, 1280)
	if err != nil {
		return err
	}
	fmt.Println("up", assigned, routes)
	return bridge(link, tunnel)
}

func runIPProxy(flags *flag.FlagSet) error {
	url := flags.String("url", "", "its own `URL`")
	assign := flags.String("assign", "", "the client's IPv4 and IPv6 `prefixes`")
	link, err := tun.CreateTUN(deviceName, 1280)
	if err != nil {
		return err
	}
	return serve(flags, quicConfig(outerPacket), func(w http.ResponseWriter, r *http.Request) {
		request, err := connectip.ParseProxyRequest(r, uritemplate.MustNew(*url))
		if err != nil {
			http.Error(w, err.Error(), http.StatusBadRequest)
			return
		}
		tunnel, err := (&connectip.Proxy{}).Proxy(w, request)
		if err != nil {
			return
		}
		tunnel.AdvertiseRoute([]connectip.IPRoute{
			{StartIP: netip.MustParseAddr("10.1.0.1"), EndIP: netip.MustParseAddr("10.1.0.6")},
			{StartIP: netip.MustParseAddr("fd01::"), EndIP: netip.MustParseAddr("fd01::ff")},
		})
		go func() {
			for {
				asked, err := tunnel.ReceiveAddressRequest(context.Background())
				if err != nil || asked.Respond(prefixes(*assign), nil) != nil {
					return
				}
			}
		}()
		fmt.Println("ended:", bridge(link, tunnel))
	})
}

func prefixes(list string) (all []netip.Prefix) {
	for text := range strings.SplitSeq(list, ",") {
		all = append(all, netip.MustParsePrefix(text))
	}
	return all
}

func bridge(link tun.Device, tunnel *connectip.Conn) error {
	write := func(packet []byte) { link.Write([][]byte{append(make([]byte, headroom), packet...)}, headroom) }
	go func() {
		packets, sizes := make([][]byte, link.BatchSize()), make([]int, link.BatchSize())
		for index := range packets {
			packets[index] = make([]byte, 1500)
		}
		for {
			count, err := link.Read(packets, sizes, 0)
			if err != nil {
				return
			}
			for index := range count {
				if icmp, _ := tunnel.WritePacket(packets[index][:sizes[index]]); icmp != nil {
					write(icmp)
				}
			}
		}
	}()
	packet := make([]byte, 1500)
	for {
		size, err := tunnel.ReadPacket(packet)
		if err != nil {
			return err
		}
		write(packet[:size])
	}
}

// runWireGuard is the wireguard-go daemon without its control socket. Keys are made from the ends' addresses.
func runWireGuard(flags *flag.FlagSet) error {
	own := flags.String("listen", "", "this end's `address:port`")
	other := flags.String("peer", "", "the other's `address:port`")
	if err := parse(flags, "listen", "peer"); err != nil {
		return err
	}
	ownKey, otherKey := sha256.Sum256([]byte(*own)), sha256.Sum256([]byte(*other))
	otherPair, err := ecdh.X25519().NewPrivateKey(otherKey[:])
	if err != nil {
		return err
	}
	// The most that fits Ethernet over IPv4.
	link, err := tun.CreateTUN(deviceName, 1440)
	if err != nil {
		return err
	}
	daemon := device.NewDevice(link, conn.NewDefaultBind(), device.NewLogger(device.LogLevelError, ""))
	settings := fmt.Sprintf("private_key=%x\nlisten_port=%d\npublic_key=%x\nendpoint=%s\nallowed_ip=0.0.0.0/0\n",
		ownKey, netip.MustParseAddrPort(*own).Port(), otherPair.PublicKey().Bytes(), *other)
	if err := daemon.IpcSet(settings); err != nil {
		return err
	}
	fmt.Println("up")
	<-daemon.Wait()
	return nil
}
